#pragma once

#include "machine.h"

namespace simulator {

// Runs a kernel to its end. It throws a Fault with the whole report.
void run(Kernel& kernel, Launch launch, GlobalMemory& memory);

}  // namespace simulator
