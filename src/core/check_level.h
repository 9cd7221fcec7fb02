// How much GEMMSMITH_CHECK asks every call to verify.
#pragma once

#include <cstdint>
#include <string>

#include "core/error.h"
#include "core/os/environment.h"
#include "core/os/fork_safe.h"

namespace gemmsmith {

enum class CheckLevel : std::uint8_t { kNone, kLayouts, kResults };

// The variable is read by the first call that asks.
inline CheckLevel check_level() {
    static constinit Lazy<CheckLevel> level;
    return level.get([] {
        const std::string text = environment_text("GEMMSMITH_CHECK");
        if (!text.empty() && text != "0" && text != "1" && text != "2") {
            fail(ErrorKind::kInvalidArgument, "GEMMSMITH_CHECK is '", text, "', but must be 0, 1 or 2.");
        }
        return static_cast<CheckLevel>(text.empty() ? 0 : text[0] - '0');
    });
}

}  // namespace gemmsmith
