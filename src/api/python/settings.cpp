#include "ops/settings.h"

#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <cstdint>

#include "api/python/export.h"
#include "api/python/tensor.h"
#include "core/settings.h"

namespace gemmsmith::python {
namespace {

int theoretical_alignment(const Optional<std::int64_t>& expected_m) {
    return ops::get_theoretical_mk_alignment_for_contiguous_layout(to_optional(expected_m));
}

tvm::ffi::Map<tvm::ffi::String, std::int64_t> stats() {
    return {
        {"compiled", counters.compiled.load()},     {"compile_us", counters.compile_us.load()},
        {"cache_hits", counters.cache_hits.load()}, {"loaded", counters.loaded.load()},
        {"launches", counters.launches.load()},     {"scratch_bytes", counters.workspace_bytes.load()},
        {"cpu_calls", counters.cpu_calls.load()},
    };
}

}  // namespace

GEMMSMITH_EXPORT(set_num_sms, ops::set_num_sms)
GEMMSMITH_EXPORT(get_num_sms, ops::get_num_sms)
GEMMSMITH_EXPORT(set_tc_util, ops::set_tc_util)
GEMMSMITH_EXPORT(get_tc_util, ops::get_tc_util)
GEMMSMITH_EXPORT(set_pdl, ops::set_pdl)
GEMMSMITH_EXPORT(get_pdl, ops::get_pdl)
GEMMSMITH_EXPORT(use_deterministic_algorithms, ops::use_deterministic_algorithms)
GEMMSMITH_EXPORT(are_deterministic_algorithms_enabled, ops::are_deterministic_algorithms_enabled)
GEMMSMITH_EXPORT(set_block_size_multiple_of, ops::set_block_size_multiple_of)
GEMMSMITH_EXPORT(set_mk_alignment_for_contiguous_layout, ops::set_mk_alignment_for_contiguous_layout)
GEMMSMITH_EXPORT(get_mk_alignment_for_contiguous_layout, ops::get_mk_alignment_for_contiguous_layout)
GEMMSMITH_EXPORT(get_theoretical_mk_alignment_for_contiguous_layout, theoretical_alignment)
GEMMSMITH_EXPORT(stats, stats)

}  // namespace gemmsmith::python
