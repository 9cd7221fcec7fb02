#include "plan/mma_source.h"

#include <array>

#include "core/error.h"

namespace gemmsmith::plan {
namespace {

// "%first, %first + 1, ...", as an asm statement names its operands.
std::string operand_list(int first, int count) {
    std::string text;
    for (int i = first; i < first + count; ++i) {
        text += concat(i == first ? "%" : ", %", i);
    }
    return text;
}

const char* operand_name(DType type) {
    return type == DType::kFP32 ? "tf32" : ptx_name(type);
}

}  // namespace

const char* ptx_name(DType type) {
    constexpr std::array kNames = {"e4m3", "e5m2", "bf16", "f16", "f32"};
    return kNames.at(static_cast<std::size_t>(type));
}

std::string enumerator_name(DType type) {
    constexpr std::array kNames = {"kE4M3", "kE5M2", "kBF16", "kFP16", "kFP32"};
    return concat("DType::", kNames.at(static_cast<std::size_t>(type)));
}

std::string mma_source(const MmaShape& shape) {
    const int count = shape.width / 2;
    std::string accumulators;
    for (int i = 0; i < count; ++i) {
        accumulators += concat(i == 0 ? "" : ", ", "\"+f\"(d[", i, "])");
    }
    const int bytes = bytes_of(shape.left);
    const std::string transposes = bytes == 2 ? concat(", ", shape.left_transposed, ", ", shape.right_transposed) : "";
    const std::string instruction =
        concat("wgmma.mma_async.sync.aligned.m64n", shape.width, "k", 32 / bytes, ".f32.", operand_name(shape.left),
               ".", operand_name(shape.right), " {", operand_list(0, count), "}, ", operand_list(count, 2), ", p, 1, 1",
               transposes, ";");
    return concat("struct Mma {\n",                                                               //
                  "    static DEVICE_INLINE void run(float (&d)[", count, "], u64 left",          //
                  ", u64 right, bool add) {\n",                                                   //
                  "        asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %", count + 2, ", 0; ",  //
                  instruction, " }\"\n",                                                          //
                  "            : ", accumulators, "\n",                                           //
                  "            : \"l\"(left), \"l\"(right), \"r\"(static_cast<u32>(add)));\n",    //
                  "    }\n};\n");
}

}  // namespace gemmsmith::plan
