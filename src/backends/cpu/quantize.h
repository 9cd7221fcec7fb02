#pragma once

#include "kernels/generic/quantize/params.h"

namespace gemmsmith::cpu {

void quantize(const QuantizeJob& job);
void clear_tail(const TailClearing& clearing);

}  // namespace gemmsmith::cpu
