#include "launch/tuning.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/string.h>

#include "api/python/export.h"
#include "core/settings.h"
#include "jit/jit.h"

namespace gemmsmith::python {
namespace {

using tvm::ffi::String;
using Candidate = tvm::ffi::Tuple<String, String, String, String, double>;

void set_tuning(const String& forced, bool lists) {
    engine::thread_tuning() = {.forced = forced, .lists = lists};
}

void set_kernel_name(const String& name) {
    engine::thread_tuning().kernel_name = name;
}

void set_compiles_only(bool flag) {
    settings.compiles_only = flag;
}

tvm::ffi::Array<Candidate> listed_candidates() {
    tvm::ffi::Array<Candidate> candidates;
    for (const auto& candidate : engine::thread_tuning().candidates) {
        candidates.push_back(Candidate(String(candidate.request), String(candidate.fields),
                                       String(candidate.kernel_name), String(candidate.kernel_source),
                                       candidate.estimated_us));
    }
    return candidates;
}

void cache_kernel(const String& name, const String& source, const String& target) {
    jit::find_or_compile({name, source}, std::string(target));
}

}  // namespace

GEMMSMITH_EXPORT(set_tuning, set_tuning)
GEMMSMITH_EXPORT(set_kernel_name, set_kernel_name)
GEMMSMITH_EXPORT(set_compiles_only, set_compiles_only)
GEMMSMITH_EXPORT(listed_candidates, listed_candidates)
GEMMSMITH_EXPORT(cache_kernel, cache_kernel)

}  // namespace gemmsmith::python
