// How much work a plan is. For groups, whose sizes only the GPU knows, these are expected values.
#pragma once

#include "backends/sm90/plan.h"

namespace gemmsmith::sm90 {

struct Workload {
    double tiles;          // over all CTAs; with split-K, each slice counts
    double tiles_per_cta;  // of the busiest CTA
    double tiles_on_sm;
    double ctas_on_sm;
    double multicast_a;  // the share of the tiles that receive a by multicast
    double multicast_b;

    double b_share;  // the bytes of a row of b over those of a row of a

    // Of an average tile.
    double k_blocks;
    double busy_warpgroups;
    double loaded_rows;   // of a
    double fetched_rows;  // of a and b that its CTA asks L2 for
    double stored_rows;

    double refetched_bytes;  // of the larger operand, beyond its size
    double missed_bytes;     // of those, the ones that L2 may have lost
    double read_bytes;       // from memory
    double written_bytes;
};

Workload workload_of(const GemmPlan& plan, const Gpu& gpu);

}  // namespace gemmsmith::sm90
