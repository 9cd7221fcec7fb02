// The operations other than GEMMs and the indexer, on the CPU. Each has finished when it returns.
#pragma once

#include "core/problems/prenorm.h"
#include "kernels/generic/cast/params.h"
#include "kernels/generic/moe/params.h"
#include "kernels/generic/moe_training/params.h"
#include "kernels/generic/quantize/params.h"
#include "kernels/generic/scales/params.h"

namespace gemmsmith::cpu {

void run(const Quantization& step);
void run(const Dequantization& step);
void run(const TailClearing& clearing);

void run(const Fp8Cast& step);
void run(const StochasticRounding& step);

void run(const ScaleConversion& step);
void run(const GroupPacking& step);

void run(const Gather& step);
void run(const ScaleSpreading& step);
void run(const GatingStep& step);
void run(const Combination& step);

void run(const SlotSorting& step);
void run(const SlotQuantization& step);
void run(const SwigluBackward& step);

void run(const PrenormProblem& problem);
void run_nvfp4_gemm(GemmProblem problem);

// Quantises one block of values, whose rows are kQuantizeTile apart. Its first code goes to `to`. Returns its scale.
float quantize_block(const float* values, i64 rows, i64 columns, u8* to, const MatrixView& codes, bool ue8m0);

}  // namespace gemmsmith::cpu
