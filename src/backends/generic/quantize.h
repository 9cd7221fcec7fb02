// Queues the quantisers' kernels. Each job has elements to write. `call` is for messages.
#pragma once

#include "kernels/generic/quantize/params.h"

namespace gemmsmith::engine {

// Sets the configuration's `vectors` and `short_tiles` itself. `pdl_trigger_early` is as in QuantizeParams.
void quantize(const char* call, const QuantizeJob& job, int device, void* stream, bool pdl_trigger_early);

void clear_tail(const char* call, TailClearing clearing, int device, void* stream);

}  // namespace gemmsmith::engine
