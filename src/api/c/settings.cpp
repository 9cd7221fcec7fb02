#include "ops/settings.h"

#include "api/c/convert.h"
#include "api/c/status.h"
#include "core/settings.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

gemmsmith_status gemmsmith_set_num_sms(int64_t count) {
    return guarded([&] { ops::set_num_sms(count); });
}

gemmsmith_status gemmsmith_get_num_sms(int64_t* count) {
    return guarded([&] { required("get_num_sms", "count", count) = ops::get_num_sms(); });
}

gemmsmith_status gemmsmith_set_pdl(int enabled) {
    return guarded([&] { settings.pdl = enabled != 0; });
}

gemmsmith_status gemmsmith_get_pdl(int* enabled) {
    return guarded([&] { required("get_pdl", "enabled", enabled) = settings.pdl ? 1 : 0; });
}

gemmsmith_status gemmsmith_use_deterministic_algorithms(int enabled) {
    return guarded([&] { settings.deterministic = enabled != 0; });
}

gemmsmith_status gemmsmith_are_deterministic_algorithms_enabled(int* enabled) {
    return guarded(
        [&] { required("are_deterministic_algorithms_enabled", "enabled", enabled) = settings.deterministic ? 1 : 0; });
}

gemmsmith_status gemmsmith_set_tc_util(int64_t percent) {
    return guarded([&] { ops::set_tc_util(percent); });
}

gemmsmith_status gemmsmith_get_tc_util(int64_t* percent) {
    return guarded([&] { required("get_tc_util", "percent", percent) = settings.tensor_core_percent; });
}

gemmsmith_status gemmsmith_set_block_size_multiple_of(int64_t m, int64_t n) {
    return guarded([&] { ops::set_block_size_multiple_of(m, n); });
}

gemmsmith_status gemmsmith_set_mk_alignment_for_contiguous_layout(int64_t alignment) {
    return guarded([&] { ops::set_mk_alignment_for_contiguous_layout(alignment); });
}

gemmsmith_status gemmsmith_get_mk_alignment_for_contiguous_layout(int64_t* alignment) {
    return guarded([&] {
        required("get_mk_alignment_for_contiguous_layout", "alignment", alignment) = settings.contiguous_alignment;
    });
}
