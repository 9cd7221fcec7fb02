#pragma once

#include <cstddef>

namespace simulator {

// What stands in for a cubin is this many zeros and then PTX. The library's cubin patch reads the zeros as an ELF
// header with no sections, and so changes nothing.
constexpr std::size_t kEmptyHeaderBytes = 64;

}  // namespace simulator
