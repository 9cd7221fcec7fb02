// Launches the steps of an expert layer. `call` is for messages.
#pragma once

#include "kernels/generic/moe/params.h"

namespace gemmsmith::engine {

void run_moe_step(const char* call, const Gather& step, int device, void* stream);
void run_moe_step(const char* call, const ScaleSpreading& step, int device, void* stream);
void run_moe_step(const char* call, const Activation& step, int device, void* stream);
void run_moe_step(const char* call, const Combination& step, int device, void* stream);

}  // namespace gemmsmith::engine
