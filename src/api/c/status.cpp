#include "api/c/status.h"

#include <new>
#include <string>

#include "core/error.h"

namespace gemmsmith::c_api {
namespace {

constexpr const char* kNoMemory = "gemmsmith: out of host memory.";

thread_local std::string last_text;
thread_local const char* last_error = "";

gemmsmith_status record(gemmsmith_status status, const char* text) noexcept {
    try {
        last_text = text;
        last_error = last_text.c_str();
    } catch (const std::bad_alloc&) {
        last_error = kNoMemory;
    }
    return status;
}

gemmsmith_status status_of(ErrorKind kind) {
    switch (kind) {
        case ErrorKind::kInvalidArgument:
            return GEMMSMITH_INVALID_ARGUMENT;
        case ErrorKind::kUnavailable:
            return GEMMSMITH_UNAVAILABLE;
        case ErrorKind::kOutOfMemory:
            return GEMMSMITH_OUT_OF_MEMORY;
        case ErrorKind::kInternal:
            break;
    }
    return GEMMSMITH_INTERNAL_ERROR;
}

}  // namespace

gemmsmith_status record_current_exception() noexcept {
    try {
        throw;
    } catch (const Error& error) {
        return record(status_of(error.kind()), error.what());
    } catch (const std::bad_alloc&) {
        return record(GEMMSMITH_OUT_OF_MEMORY, kNoMemory);
    } catch (const std::exception& error) {
        return record(GEMMSMITH_INTERNAL_ERROR, error.what());
    } catch (...) {
        return record(GEMMSMITH_INTERNAL_ERROR, "gemmsmith: a callback threw an exception.");
    }
}

}  // namespace gemmsmith::c_api

const char* gemmsmith_last_error() {
    return gemmsmith::c_api::last_error;
}
