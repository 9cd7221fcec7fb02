#pragma once

namespace gemmsmith {

// Registers per thread in a warp-specialised CTA: one producer warpgroup, the consumers and any FP4 dequant warpgroups.
// Every thread starts with an equal share of the SM's 65,536. `setmaxnreg` then gives the consumers what the rest free.
struct RegisterBudget {
    static constexpr int kDequant = 56;

    int entry;
    int producer;
    int consumer;

    constexpr RegisterBudget(int consumer_warpgroups, int max_ctas_per_sm, int dequant_warpgroups = 0)
        : entry(65536 / (128 * (consumer_warpgroups + 1 + dequant_warpgroups) * max_ctas_per_sm) / 8 * 8),
          producer(consumer_warpgroups == 1 || (consumer_warpgroups == 2 && max_ctas_per_sm == 1) ? 40 : 32),
          consumer(((consumer_warpgroups + 1 + dequant_warpgroups) * entry - producer - dequant_warpgroups * kDequant) /
                   consumer_warpgroups / 8 * 8) {}
};

}  // namespace gemmsmith
