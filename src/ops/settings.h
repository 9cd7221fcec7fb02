// The accessors of core/settings.h that check or compute something. Bindings read and write the rest directly.
#pragma once

#include <cstdint>
#include <optional>

namespace gemmsmith::ops {

// 0 lifts the limit and leaves CUDA untouched. With no GPU any count is accepted, and it has no effect.
void set_num_sms(std::int64_t count);
// The limit, or else the current GPU's SMs, or with no GPU the CPU backend's threads.
int get_num_sms();
void set_tc_util(std::int64_t percent);
void set_block_size_multiple_of(std::int64_t m, std::int64_t n);
void set_mk_alignment_for_contiguous_layout(std::int64_t alignment);
int get_theoretical_mk_alignment_for_contiguous_layout(std::optional<std::int64_t> expected_m);

}  // namespace gemmsmith::ops
