// Moves scales between layouts on the CPU.
#pragma once

#include "kernels/common/scale_params.h"

namespace gemmsmith::cpu {

void move_scales(const ScaleConversion& conversion);
void move_scales(const GroupPacking& packing);
void move_scales(const Unpacking& unpacking);

}  // namespace gemmsmith::cpu
