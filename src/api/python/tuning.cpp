// Lets benchmarks and tests list a call's plans, and force one.
#include "launch/tuning.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/string.h>

#include "api/python/export.h"
#include "api/python/kernel_source.h"

namespace gemmsmith::python {
namespace {

using tvm::ffi::Map;
using tvm::ffi::String;
using Candidate = tvm::ffi::Tuple<String, String, Record, double>;

void set_tuning(const String& forced, bool lists) {
    launch::Tuning& tuning = launch::thread_tuning();
    tuning.forced = forced;
    tuning.lists = lists;
    tuning.candidates.clear();
}

void set_steering(const Map<String, String>& amendments, const Map<String, bool>& fusions) {
    launch::Tuning& tuning = launch::thread_tuning();
    tuning.amendments = {amendments.begin(), amendments.end()};
    tuning.fusions = {fusions.begin(), fusions.end()};
}

void set_kernel_name(const String& name) {
    launch::thread_tuning().kernel_name = name;
}

tvm::ffi::Array<Candidate> listed_candidates() {
    tvm::ffi::Array<Candidate> candidates;
    for (const auto& candidate : launch::thread_tuning().candidates) {
        candidates.push_back(Candidate(String(candidate.request), String(candidate.fields), to_record(candidate.kernel),
                                       candidate.estimated_us));
    }
    return candidates;
}

}  // namespace

GEMMSMITH_EXPORT(set_tuning, set_tuning)
GEMMSMITH_EXPORT(set_steering, set_steering)
GEMMSMITH_EXPORT(set_kernel_name, set_kernel_name)
GEMMSMITH_EXPORT(listed_candidates, listed_candidates)

}  // namespace gemmsmith::python
