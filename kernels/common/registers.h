#pragma once

namespace gemmsmith {

// The registers of a block with one producer warpgroup and some consumers. Every thread starts with an equal share of
// the SM's 65,536. The producers then give up what they can.
struct RegisterBudget {
    int entry;
    int producer;
    int consumer;

    constexpr RegisterBudget(int consumer_warpgroups, int blocks_per_sm)
        : entry(65536 / (128 * (consumer_warpgroups + 1) * blocks_per_sm) / 8 * 8),
          producer(consumer_warpgroups == 1 || (consumer_warpgroups == 2 && blocks_per_sm == 1) ? 40 : 32),
          consumer(((consumer_warpgroups + 1) * entry - producer) / consumer_warpgroups / 8 * 8) {}
};

}  // namespace gemmsmith
