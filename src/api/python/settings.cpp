// What applies to the whole process: settings, counters, and the folders that are searched.
#include "ops/settings.h"

#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <cstdint>

#include "api/python/export.h"
#include "api/python/tensor.h"
#include "core/settings.h"
#include "cuda/cublaslt_library.h"
#include "jit/cache_folders.h"
#include "jit/nvrtc.h"

namespace gemmsmith::python {
namespace {

template <auto setting>
auto get_setting() {
    return (settings.*setting).load();
}

template <auto setting>
void set_flag(bool enabled) {
    settings.*setting = enabled;
}

// A path crosses as bytes, since it need not be UTF-8.
template <auto add>
void add_folder(const tvm::ffi::Bytes& folder) {
    add(folder);
}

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
GEMMSMITH_EXPORT(get_tc_util, get_setting<&Settings::tensor_core_percent>)
GEMMSMITH_EXPORT(set_pdl, set_flag<&Settings::pdl>)
GEMMSMITH_EXPORT(get_pdl, get_setting<&Settings::pdl>)
GEMMSMITH_EXPORT(use_deterministic_algorithms, set_flag<&Settings::deterministic>)
GEMMSMITH_EXPORT(are_deterministic_algorithms_enabled, get_setting<&Settings::deterministic>)
GEMMSMITH_EXPORT(set_block_size_multiple_of, ops::set_block_size_multiple_of)
GEMMSMITH_EXPORT(set_mk_alignment_for_contiguous_layout, ops::set_mk_alignment_for_contiguous_layout)
GEMMSMITH_EXPORT(get_mk_alignment_for_contiguous_layout, get_setting<&Settings::contiguous_alignment>)
GEMMSMITH_EXPORT(get_theoretical_mk_alignment_for_contiguous_layout, theoretical_alignment)
GEMMSMITH_EXPORT(set_compiles_only, set_flag<&Settings::compiles_only>)
GEMMSMITH_EXPORT(stats, stats)
GEMMSMITH_EXPORT(add_nvrtc_folder, add_folder<jit::add_search_folder>)
GEMMSMITH_EXPORT(add_cublaslt_folder, add_folder<cuda::cublaslt::add_search_folder>)

// What `import deep_gemm` changes.
GEMMSMITH_EXPORT(add_deep_gemm_cache_folder, jit::add_deep_gemm_cache_folder)

}  // namespace gemmsmith::python
