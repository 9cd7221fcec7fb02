// What the cost model misses, learned from the same sweeps by a network of one small layer. It sees how a plan fits its
// GEMM and the GPU, never the sizes themselves, and moves an estimate by about a fifth at most.
#pragma once

#include <array>

#include "backends/sm90/cost_model.h"

namespace gemmsmith::sm90 {

constexpr int kFeatureCount = 44;
constexpr int kUnitCount = 48;
constexpr double kMostCorrection = 0.2;  // of the estimate's logarithm, which it nears and never reaches

using Features = std::array<double, kFeatureCount>;
using Units = std::array<float, kUnitCount>;

struct CorrectionWeights {
    std::array<Units, kFeatureCount> inputs;
    Units biases;
    Units outputs;
};

Features features_of(const GemmPlan& plan, const Gpu& gpu, const Workload& work, const Estimate& uncorrected);

// A factor for the estimate. It is 1 under an SM limit, and for the kernel variants that bench/sweep.py does not time.
double correction(const GemmPlan& plan, const Gpu& gpu, const Workload& work, const Estimate& uncorrected);

}  // namespace gemmsmith::sm90
