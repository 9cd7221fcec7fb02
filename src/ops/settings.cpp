#include "ops/settings.h"

#include "core/os/cores.h"
#include "core/os/environment.h"
#include "core/settings.h"
#include "dispatch/inspect.h"
#include "ops/args/argument.h"

namespace gemmsmith::ops {
namespace {

// The best alignment of M-grouped GEMMs. On Hopper it does not depend on how many rows a group has.
constexpr int kBestContiguousAlignment = 128;

// Runs when the library is loaded, so that no call has to ask whether the variable has been read.
[[gnu::constructor]] void read_deterministic_variable() {
    settings.deterministic = environment_flag("GEMMSMITH_DETERMINISTIC");
}

}  // namespace

void set_num_sms(std::int64_t count) {
    constexpr const char* kCall = "set_num_sms";
    require_not_negative(kCall, "the count", count, " Pass 0 to use every SM.");
    if (const auto sms = count > 0 ? dispatch::current_gpu_sms() : std::nullopt; sms && count > *sms) {
        refuse(kCall, "the count is ", count, ", but the GPU has ", *sms, " SMs. Pass 0 to use them all.");
    }
    settings.sm_limit = checked_int(kCall, "the count", count, 0);
}

int get_num_sms() {
    if (const int limit = settings.sm_limit; limit > 0) {
        return limit;
    }
    const std::optional<int> sms = dispatch::current_gpu_sms();
    return sms ? *sms : usable_cores();
}

void set_tc_util(std::int64_t percent) {
    const int checked = checked_int("set_tc_util", "the percentage", percent, 0, 100);
    settings.tensor_core_percent = checked == 0 ? 100 : checked;
}

void set_block_size_multiple_of(std::int64_t m, std::int64_t n) {
    constexpr const char* kCall = "set_block_size_multiple_of";
    const int multiple_m = checked_int(kCall, "the multiple for m", m, 1);
    const int multiple_n = checked_int(kCall, "the multiple for n", n, 1);
    settings.tile_multiple_m = multiple_m;
    settings.tile_multiple_n = multiple_n;
}

void set_mk_alignment_for_contiguous_layout(std::int64_t alignment) {
    settings.contiguous_alignment =
        checked_int("set_mk_alignment_for_contiguous_layout", "the alignment", alignment, 1);
}

int get_theoretical_mk_alignment_for_contiguous_layout(std::optional<std::int64_t> expected_m) {
    require_not_negative("get_theoretical_mk_alignment_for_contiguous_layout", "expected_m", expected_m.value_or(0));
    return kBestContiguousAlignment;
}

}  // namespace gemmsmith::ops
