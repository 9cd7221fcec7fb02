// Queues the kernels that move scales between layouts, or expand FP4. Each job has elements to write.
// `call` is for messages.
#pragma once

#include "kernels/generic/scales/mx_params.h"

namespace gemmsmith::engine {

void move_scales(const char* call, const ScaleConversion& conversion, int device, void* stream);
void move_scales(const char* call, const GroupPacking& packing, int device, void* stream);
void move_scales(const char* call, const Unpacking& unpacking, int device, void* stream);
void move_scales(const char* call, const ByteScaleCopy& copy, int device, void* stream);
void expand(const char* call, const Fp4Expansion& expansion, int device, void* stream);

}  // namespace gemmsmith::engine
