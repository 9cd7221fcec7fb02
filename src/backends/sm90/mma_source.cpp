#include "backends/sm90/mma_source.h"

#include "launch/entry_point.h"

namespace gemmsmith::sm90 {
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
    return type == DType::kFP32 ? "tf32" : launch::ptx_name(type);
}

std::string accumulator_list(int count, const char* constraint) {
    std::string text;
    for (int i = 0; i < count; ++i) {
        text += concat(i == 0 ? "\"" : ", \"", constraint, "\"(d[", i, "])");
    }
    return text;
}

// FP4 reaches the tensor cores as E4M3 in registers.
std::string source_for_fp4(const MmaShape& shape) {
    const int count = shape.width / 2;
    const auto statement = [&](bool adds) {
        return concat("asm volatile(\"wgmma.mma_async.sync.aligned.m64n", shape.width, "k32.f32.e4m3.",
                      operand_name(shape.right), " {", operand_list(0, count), "}, {", operand_list(count, 4), "}, %",
                      count + 4, ", ", adds, ", 1, 1;\"\n",  //
                      "            : ", accumulator_list(count, adds ? "+f" : "=f"), "\n",
                      R"(            : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));)");
    };
    return concat("struct Mma {\n    template <bool kAdds>\n",  //
                  "    static DEVICE_INLINE void run(float (&d)[", count, "], const u32 (&left)[4], u64 right) {\n",
                  "        if constexpr (kAdds) ", statement(true), "\n",  //
                  "        else ", statement(false), "\n    }\n};\n");
}

}  // namespace

std::string mma_source(const MmaShape& shape) {
    if (shape.left == DType::kE2M1) {
        return source_for_fp4(shape);
    }
    const int count = shape.width / 2;
    const std::string accumulators = accumulator_list(count, "+f");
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

}  // namespace gemmsmith::sm90
