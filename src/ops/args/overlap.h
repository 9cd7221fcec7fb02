// Whether two strided tensors share memory.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace gemmsmith::ops {

// The bytes from a tensor's first element to the end of its last, or more than kMaxSpanBytes if they are too many.
// The tensor has elements, and no negative stride in a dimension longer than 1.
std::int64_t span_bytes(const Tensor& tensor);

// Whether a byte belongs to an element of each. Views that interleave, such as two column slices of one buffer, do
// not overlap. Views so entangled that millions of steps cannot tell them apart count as overlapping.
// Both tensors must meet span_bytes()'s conditions and lie within kMaxSpanBytes.
bool overlap(const Tensor& first, const Tensor& second);

}  // namespace gemmsmith::ops
