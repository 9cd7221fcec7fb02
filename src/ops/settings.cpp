#include "ops/settings.h"

#include "core/os/cores.h"
#include "core/os/environment.h"
#include "core/settings.h"
#include "cuda/device.h"
#include "ops/args/argument.h"

namespace gemmsmith::ops {
namespace {

// On Hopper it does not depend on how many rows a group has.
constexpr int kBestContiguousAlignment = 128;

// Runs when the library is loaded, so that no call has to ask whether the variable has been read.
[[gnu::constructor]] void read_deterministic_variable() {
    settings.deterministic = environment_flag("GEMMSMITH_DETERMINISTIC");
}

constexpr int kUnread = -1;
constinit std::atomic<int> known_check_level = kUnread;

int read_check_level() {
    const std::string text = environment_text("GEMMSMITH_CHECK");
    if (!text.empty() && text != "0" && text != "1" && text != "2") {
        fail(ErrorKind::kInvalidArgument, "GEMMSMITH_CHECK is '", text, "', but must be 0, 1 or 2.");
    }
    return text.empty() ? 0 : text[0] - '0';
}

int in_range(const char* call, const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
    if (value < least || value > most) {
        refuse(call, name, " is ", value, ", but must be from ", least, " to ", most, ".");
    }
    return static_cast<int>(value);
}

int current_gpu_sms() {
    return cuda::describe(cuda::current_device()).sms;
}

}  // namespace

void set_num_sms(std::int64_t count) {
    constexpr const char* kCall = "set_num_sms";
    if (count < 0) {
        refuse(kCall, "the count is ", count, ", but may not be negative. Pass 0 to use every SM.");
    }
    if (count > 0 && cuda::device_count() > 0 && count > current_gpu_sms()) {
        refuse(kCall, "the count is ", count, ", but the GPU has ", current_gpu_sms(), " SMs. Pass 0 to use them all.");
    }
    settings.sm_limit = in_range(kCall, "the count", count, 0, kMaxExtent);
}

int get_num_sms() {
    if (const int limit = settings.sm_limit; limit > 0) {
        return limit;
    }
    return cuda::device_count() > 0 ? current_gpu_sms() : usable_cores();
}

void set_tc_util(std::int64_t percent) {
    const int checked = in_range("set_tc_util", "the percentage", percent, 0, 100);
    settings.tensor_core_percent = checked == 0 ? 100 : checked;
}

int get_tc_util() {
    return settings.tensor_core_percent;
}

void set_pdl(bool enabled) {
    settings.pdl = enabled;
}

bool get_pdl() {
    return settings.pdl;
}

void use_deterministic_algorithms(bool enabled) {
    settings.deterministic = enabled;
}

bool are_deterministic_algorithms_enabled() {
    return settings.deterministic;
}

CheckLevel check_level() {
    if (known_check_level == kUnread) [[unlikely]] {
        known_check_level = read_check_level();
    }
    return static_cast<CheckLevel>(known_check_level.load());
}

void set_block_size_multiple_of(std::int64_t m, std::int64_t n) {
    constexpr const char* kCall = "set_block_size_multiple_of";
    const int multiple_m = in_range(kCall, "the multiple for m", m, 1, kMaxExtent);
    const int multiple_n = in_range(kCall, "the multiple for n", n, 1, kMaxExtent);
    settings.tile_multiple_m = multiple_m;
    settings.tile_multiple_n = multiple_n;
}

void set_mk_alignment_for_contiguous_layout(std::int64_t alignment) {
    settings.contiguous_alignment =
        in_range("set_mk_alignment_for_contiguous_layout", "the alignment", alignment, 1, kMaxExtent);
}

int get_mk_alignment_for_contiguous_layout() {
    return settings.contiguous_alignment;
}

int get_theoretical_mk_alignment_for_contiguous_layout(std::optional<std::int64_t> expected_m) {
    if (expected_m && *expected_m < 0) {
        refuse("get_theoretical_mk_alignment_for_contiguous_layout", "expected_m is ", *expected_m,
               ", but may not be negative.");
    }
    return kBestContiguousAlignment;
}

}  // namespace gemmsmith::ops
