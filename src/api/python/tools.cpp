// What the command line and CI ask of the library. python/gemmsmith/_ffi/tools.py gives the results their types.
#include <tvm/ffi/container/array.h>

#include <string>

#include "api/python/export.h"
#include "api/python/kernel_source.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "dispatch/inspect.h"
#include "jit/cache_folders.h"
#include "jit/nvrtc.h"
#include "jit/warm_up.h"

namespace gemmsmith::python {
namespace {

using Records = tvm::ffi::Array<Record>;

// Text that is or may quote a path, which need not be UTF-8.
tvm::ffi::Bytes raw(const std::string& text) {
    return {text};
}

Records kernel_sources(bool serving_only, const std::string& target) {
    Records records;
    for (const jit::KernelSource& source : dispatch::kernel_sources(target, serving_only)) {
        records.push_back(to_record(source));
    }
    return records;
}

// For a hand-written kernel.
Record kernel_source(const std::string& name, const std::string& text) {
    return to_record(jit::KernelSource{.name = name, .text = text});
}

Record to_record(const jit::WarmUpProgress& progress) {
    return {{"total", progress.total},
            {"done", progress.done},
            {"compiled", progress.compiled},
            {"unsaved", progress.unsaved}};
}

Record warm_up(const std::string& target, const tvm::ffi::Function& callback) {
    const auto sources = dispatch::kernel_sources(target, /*serving_only=*/true);
    const auto report = [&](const jit::WarmUpProgress& progress) { return callback(to_record(progress)).cast<bool>(); };
    return to_record(jit::warm_up(sources, target, report));
}

template <auto action>
Records cache_folders() {
    Records records;
    for (const jit::CacheFolder& folder : action()) {
        records.push_back({{"path", raw(folder.path)},
                           {"entries", folder.entries},
                           {"bytes", folder.bytes},
                           {"writable", folder.writable},
                           {"trusted", folder.trusted}});
    }
    return records;
}

template <LibraryReport (*kReport)()>
Record library_report() {
    const LibraryReport report = kReport();
    return {{"path", raw(report.path)},
            {"version", report.version},
            {"problem", raw(report.problem)},
            {"fix", raw(report.fix)}};
}

Records gpus() {
    Records records;
    for (int device = 0; device < cuda::device_count(); ++device) {
        const Gpu& gpu = cuda::describe(device);
        records.push_back({{"name", raw(gpu.name)},
                           {"capability", concat(gpu.major, ".", gpu.minor)},
                           {"sms", gpu.sms},
                           {"target", cuda::target_of(device)},
                           {"backend", dispatch::backend_name(device)}});
    }
    return records;
}

}  // namespace

GEMMSMITH_EXPORT(kernel_sources, kernel_sources)
GEMMSMITH_EXPORT(kernel_source, kernel_source)
GEMMSMITH_EXPORT(warm_up, warm_up)
GEMMSMITH_EXPORT(list_cache, cache_folders<jit::list_cache>)
GEMMSMITH_EXPORT(clear_cache, cache_folders<jit::clear_cache>)
GEMMSMITH_EXPORT(driver_report, library_report<cuda::driver_report>)
GEMMSMITH_EXPORT(nvrtc_report, library_report<jit::nvrtc_report>)
GEMMSMITH_EXPORT(gpus, gpus)
GEMMSMITH_EXPORT(target_override, cuda::target_override)

}  // namespace gemmsmith::python
