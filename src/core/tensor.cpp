#include "core/tensor.h"

#include <ostream>

namespace gemmsmith {

std::ostream& operator<<(std::ostream& out, DType dtype) {
    constexpr std::array kNames = {"float8_e4m3fn",    "float8_e5m2", "bfloat16",      "float16",
                                   "float32",          "int32",       "uint8",         "int8",
                                   "float4_e2m1fn_x2", "int64",       "float8_e8m0fnu"};
    return out << kNames.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, Device device) {
    if (device.kind == Device::Kind::kCpu) {
        return out << "cpu";
    }
    return out << "cuda:" << device.ordinal;
}

}  // namespace gemmsmith
