// Turns exceptions into status codes at the C boundary.
#pragma once

#include "gemmsmith/gemmsmith.h"

namespace gemmsmith::c_api {

// Keeps the text of the exception being handled for gemmsmith_last_error(), and returns its status.
gemmsmith_status record_current_exception() noexcept;

template <typename Body>
gemmsmith_status guarded(const Body& body) noexcept {
    try {
        body();
        return GEMMSMITH_OK;
    } catch (...) {
        return record_current_exception();
    }
}

}  // namespace gemmsmith::c_api
