// What a CTA of a slot GEMM keeps in shared memory about its slots.
#pragma once

#include "kernels/common/prologue.h"

namespace gemmsmith::sm90 {

constexpr int kSlotTileColumns = 64;
constexpr int kSlotResultBytes = 2 * kSlotTileColumns;  // a slot's tile in BF16

struct ListedSlot {
    int expert;
    int source_row;
    float weight;
};

// A token's slots that name a local expert. This CTA takes those from `first` up to `end`.
struct SlotList {
    u64 delivered;  // the other CTAs' results are in
    u64 finished;   // for the watchdog
    int count;
    int first;
    int end;
    ListedSlot slots[kMostSlotsOfToken];
};

}  // namespace gemmsmith::sm90
