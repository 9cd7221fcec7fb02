#pragma once

#include "kernels/sm90/packed/params.h"
#include "kernels/sm90/slot_list.h"

namespace gemmsmith::sm90::packed {

// The stages come first. The quantised a is one row: those of the CTA's slots, one after another.
struct SlotLayout {
    int a_codes = 0;  // which is also where the stages end
    int a_scales = 0;
    int results = 0;  // of each of a token's slots, in BF16
    int list = 0;
    int bytes = 0;

    constexpr SlotLayout() = default;
    // wgmma reads seven more rows, each 16 bytes after the last. A block's scale is followed by one that is never used.
    constexpr SlotLayout(const Config& config, int stages, int blocks, int summed_slots)
        : a_codes(stages * StageLayout(config).bytes),
          a_scales(a_codes + (blocks + 1) * kScaleBlock),
          results(a_scales + 8 * blocks),
          list(results + summed_slots * kSlotResultBytes),
          bytes(list + static_cast<int>(sizeof(SlotList))) {}
};

struct SlotParams {
    WeightParams b;
    Slots slots;
    MatrixView source;  // BF16. With a gate, each row is gate and then up
    MatrixView d;
    GateFunction gate;
    SlotLayout layout;
    int m;
    int n;
    int k;
    int experts;
    int split;  // the CTAs that share a token's slots
    bool ue8m0;
    bool constant_routing;  // it and b may be read before the PDL wait
    bool pdl_trigger;
    int watchdog_ms;
};

}  // namespace gemmsmith::sm90::packed
