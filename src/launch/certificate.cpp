#include "launch/certificate.h"

#include <algorithm>
#include <filesystem>

#include "core/os/environment.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/per_device.h"
#include "jit/cache.h"
#include "jit/cache_folders.h"
#include "launch/diagnostics.h"

namespace gemmsmith::launch {
namespace {

// The file is one line: either of these, and the finding.
constexpr std::string_view kPassed = "passed: ";
constexpr std::string_view kRefused = "refused: ";

constinit cuda::PerDevice<bool> decisions;

// The driver tells only its version of CUDA. Its own is in the name of its file, such as libcuda.so.580.65.06.
std::string driver_identity() {
    const LibraryReport driver = cuda::driver_report();
    std::error_code ignored;
    return concat(driver.version, ' ', std::filesystem::canonical(driver.path, ignored).filename().string());
}

}  // namespace

std::string certificate_name(int device) {
    const Gpu& gpu = cuda::describe(device);
    const std::string subject = concat(gpu.name, '\n', gpu.sms, '\n', driver_identity(), '\n',
                                       jit::nvrtc_report().version, '\n', GEMMSMITH_CERTIFIED_BUILD);
    // An entry's stem adds the target, and a hash of all the kernels' sources.
    return jit::entry_stem({.name = "sm100", .text = subject}, cuda::target_of(device)) + ".certificate";
}

// A refusal in any folder wins: a newer verdict cannot replace one in a folder that is read-only.
std::optional<Certificate> read_certificate(int device) {
    const std::string name = certificate_name(device);
    std::optional<Certificate> found;
    for (const jit::Folder& folder : jit::cache_folders()) {
        std::string line = jit::read_file(folder, name).value_or("");
        if (!line.ends_with('\n') || !(line.starts_with(kPassed) || line.starts_with(kRefused))) {
            continue;
        }
        // It may quote an error, and is printed.
        std::erase_if(line, [](char letter) { return letter < ' ' || letter > '~'; });
        const bool passed = line.starts_with(kPassed);
        if (!found || (found->passed && !passed)) {
            found = Certificate{passed, line.substr((passed ? kPassed : kRefused).size())};
        }
    }
    return found;
}

bool write_certificate(int device, const Certificate& certificate) {
    const std::string name = certificate_name(device);
    const std::string line = concat(certificate.passed ? kPassed : kRefused, certificate.finding, '\n');
    return std::ranges::any_of(jit::cache_folders(), [&](const jit::Folder& folder) {
        return jit::make_writable_folder(folder) && jit::write_file_atomically(folder, name, line);
    });
}

std::string obstacle_to_tcgen05(int device) {
    if (environment_text("GEMMSMITH_BACKEND") == "sm100") {
        return "";
    }
    const std::optional<Certificate> certificate = read_certificate(device);
    if (!certificate) {
        return "Blackwell's own kernels have not been checked on this GPU, driver and build. Run `gemmsmith selftest`";
    }
    return certificate->passed ? "" : "`gemmsmith selftest` found that " + certificate->finding;
}

bool may_use_tcgen05(int device) {
    return decisions.get(device, [&] {
        const std::string obstacle = obstacle_to_tcgen05(device);
        if (!obstacle.empty()) {
            log_once(concat("gemmsmith: the portable kernels serve this GPU, since ", obstacle, ".\n"));
        }
        return obstacle.empty();
    });
}

}  // namespace gemmsmith::launch
