#pragma once

namespace gemmsmith {

// The registers of a block with one producer warpgroup, some consumers and perhaps an expander of FP4. Every thread
// starts with an equal share of the SM's 65,536. The consumers then get what the others can give up.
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
