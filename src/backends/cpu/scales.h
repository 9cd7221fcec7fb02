// Moves scales between layouts, and expands FP4, on the CPU.
#pragma once

#include "kernels/generic/scales/mx_params.h"

namespace gemmsmith::cpu {

void move_scales(const ScaleConversion& conversion);
void move_scales(const GroupPacking& packing);
void move_scales(const Unpacking& unpacking);
void move_scales(const ByteScaleCopy& copy);
void expand(const Fp4Expansion& expansion);

}  // namespace gemmsmith::cpu
