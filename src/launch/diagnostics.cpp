#include "launch/diagnostics.h"

#include <atomic>
#include <cstdio>
#include <set>

#include "core/os/environment.h"
#include "core/os/fork_safe.h"
#include "cuda/instruction_set.h"

namespace gemmsmith::launch {
namespace {

constinit std::atomic<bool> wants_portable_notice = false;
constinit std::atomic<bool> gave_portable_notice = false;

}  // namespace

int watchdog_ms() {
    return environment_flag("GEMMSMITH_WATCHDOG") ? 10000 : 0;
}

bool is_logging() {
    return environment_flag("GEMMSMITH_LOG");
}

bool is_first_log_of(const std::string& text) {
    static constinit Lazy<std::set<std::string>> seen;
    static constinit ForkSafeMutex mutex;
    auto& texts = seen.get([] { return std::set<std::string>{}; });
    const std::lock_guard lock(mutex);
    return texts.insert(text).second;
}

void log_once(const std::string& text) {
    if (is_first_log_of(text)) {
        std::fputs(text.c_str(), stderr);
    }
}

void ask_for_portable_notice() {
    wants_portable_notice = true;
}

void give_portable_notice(std::string_view target) {
    if (wants_portable_notice && cuda::capability_of(target) / 10 == 10 && !gave_portable_notice.exchange(true)) {
        std::fputs(
            "gemmsmith: on SM100 and SM103 this deep_gemm runs portable kernels, which do not use Blackwell's own "
            "tensor-core instructions. DeepGEMM's do, so expect it to be faster on this GPU.\n",
            stderr);
    }
}

}  // namespace gemmsmith::launch
