// How much GEMMSMITH_CHECK asks every call to verify.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "core/error.h"
#include "core/os/environment.h"

namespace gemmsmith {

enum class CheckLevel : std::uint8_t { kNone, kLayouts, kResults };

// The variable is read by the first call that asks. An atomic holds it, since a forked child could inherit the lock of
// an ordinary static while another thread has it.
inline CheckLevel check_level() {
    constexpr int kUnread = -1;
    static constinit std::atomic<int> level = kUnread;
    if (level == kUnread) [[unlikely]] {
        const std::string text = environment_text("GEMMSMITH_CHECK");
        if (!text.empty() && text != "0" && text != "1" && text != "2") {
            fail(ErrorKind::kInvalidArgument, "GEMMSMITH_CHECK is '", text, "', but must be 0, 1 or 2.");
        }
        level = text.empty() ? 0 : text[0] - '0';
    }
    return static_cast<CheckLevel>(level.load());
}

}  // namespace gemmsmith
