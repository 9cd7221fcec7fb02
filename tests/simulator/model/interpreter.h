#pragma once

#include "machine.h"

namespace simulator {

// Runs up to `count` instructions, and tells whether the warp could go on.
bool interpret(Warp& warp, int count);

}  // namespace simulator
