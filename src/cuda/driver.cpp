#include "cuda/driver.h"

#include <pthread.h>

#include <atomic>
#include <memory>

namespace gemmsmith::cuda {
namespace {

constexpr const char* kLibraryName = "libcuda.so.1";
constexpr const char* kInstallFix =
    "Install NVIDIA driver 525 or newer. In a container, pass the GPUs in, as with `docker run --gpus all`.";
constexpr const char* kForkProblem = "CUDA was initialised before this process was forked, so it cannot use a GPU";
constexpr const char* kForkFix = "Start the process with the 'spawn' method, or fork before the first use of CUDA.";

// No lock guards these. cuInit is thread-safe, and may register fork handlers, which must not happen while a fork
// waits for a lock of ours. Threads that race here each make a table, and one is kept.
constinit std::atomic<const api::Functions*> initialised = nullptr;
constinit std::atomic<bool> forked_after_init = false;

void after_fork_in_child() {
    if (initialised.exchange(nullptr) != nullptr) {
        forked_after_init = true;
    }
}

[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, after_fork_in_child);

// The toolkit's link-time stub has the symbol too, but returns an error.
int version_of(const SharedLibrary& library) {
    api::DriverGetVersion* get_version = nullptr;
    int version = 0;
    return library.bind(get_version, "cuDriverGetVersion") && get_version(&version) == api::kSuccess ? version : 0;
}

// Returns the name of a function that the driver lacks, or null.
const char* bind_all(const SharedLibrary& library, api::Functions& functions) {
    api::GetProcAddress* get_address = nullptr;
    if (!library.bind(get_address, "cuGetProcAddress_v2")) {
        return "cuGetProcAddress_v2";
    }
    const char* missing = nullptr;
    int version = api::kVersion;
    const auto bind = [&]<typename Function>(Function*& function, const char* name) {
        void* address = nullptr;
        int status = 0;
        if (get_address(name, &address, version, api::kLookUpLegacyStream, &status) != api::kSuccess ||
            address == nullptr) {
            missing = name;
        }
        function = reinterpret_cast<Function*>(address);
    };
#define GEMMSMITH_BIND(name, ...) bind(functions.name, #name);
    GEMMSMITH_DRIVER_FUNCTIONS(GEMMSMITH_BIND)
    if (version_of(library) >= api::kFirstWithGreenContexts) {
        version = api::kFirstWithGreenContexts;
        GEMMSMITH_GREEN_CONTEXT_FUNCTIONS(GEMMSMITH_BIND)
    }
#undef GEMMSMITH_BIND
    return missing;
}

std::string error_text(const api::Functions& functions, api::Result result) {
    const char* name = nullptr;
    const char* text = nullptr;
    functions.cuGetErrorName(result, &name);
    functions.cuGetErrorString(result, &text);
    return name == nullptr || text == nullptr ? concat("error ", result) : concat(name, " (", text, ")");
}

}  // namespace

int driver_version() {
    return version_of(SharedLibrary(kLibraryName));
}

LibraryReport driver_report() {
    const SharedLibrary library(kLibraryName);
    const int version = version_of(library);
    const std::string release = concat(version / 1000, '.', version % 1000 / 10);
    const auto report = [&](const std::string& problem, const char* fix) {
        return LibraryReport{.path = library.path(), .version = release, .problem = problem, .fix = fix};
    };
    if (forked_after_init) {
        return report(kForkProblem, kForkFix);
    }
    if (!library.is_open()) {
        return report(concat("the NVIDIA driver was not found (", library.problem(), ")"), kInstallFix);
    }
    if (version == 0) {
        return report(concat(library.path(), " is a stub, not the NVIDIA driver"),
                      "Take its folder out of LD_LIBRARY_PATH, and install NVIDIA driver 525 or newer.");
    }
    if (version < api::kVersion) {
        return report(concat("the NVIDIA driver supports CUDA ", release, ", but 12.0 is needed"), kInstallFix);
    }
    auto functions = std::make_unique<api::Functions>();
    if (const char* missing = bind_all(library, *functions)) {
        return report(concat("the NVIDIA driver at ", library.path(), " lacks ", missing), kInstallFix);
    }
    const api::Result result = functions->cuInit(0);
    if (result == api::kNotInitialized) {  // the usual cause: another library initialised CUDA in our parent
        return report(concat("the NVIDIA driver did not start: ", error_text(*functions, result),
                             ". This happens in a process that was forked after CUDA was initialised"),
                      kForkFix);
    }
    if (result == api::kNoDevice) {
        return report("the NVIDIA driver sees no GPU",
                      "Check CUDA_VISIBLE_DEVICES and `nvidia-smi`. In a container, pass the GPUs in.");
    }
    if (result != api::kSuccess) {
        return report(concat("the NVIDIA driver did not start: ", error_text(*functions, result)),
                      "Check that `nvidia-smi` works. After a driver update, restart the machine.");
    }
    const api::Functions* none = nullptr;
    if (initialised.compare_exchange_strong(none, functions.get())) {
        [[maybe_unused]] const api::Functions* kept_for_good = functions.release();
    }
    return report("", "");
}

const api::Functions& driver() {
    if (const api::Functions* functions = initialised.load(std::memory_order_acquire)) [[likely]] {
        return *functions;
    }
    const LibraryReport report = driver_report();
    if (!report.problem.empty()) {
        fail(ErrorKind::kUnavailable, report.problem, ". ", report.fix);
    }
    return *initialised.load();
}

std::string error_text(api::Result result) {
    return error_text(driver(), result);
}

}  // namespace gemmsmith::cuda
