#pragma once

#include "kernels/common/quantize_params.h"

namespace gemmsmith::cpu {

void quantize(const QuantizeJob& job);
void clear_tail(const TailClearing& clearing);

}  // namespace gemmsmith::cpu
