#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace gemmsmith {

enum class ErrorKind {
    kInvalidArgument,  // the caller can fix the call
    kUnavailable,      // the machine lacks something: a driver, NVRTC, a supported GPU, a cached kernel
    kOutOfMemory,
    kInternal,  // the driver or the compiler failed
};

// The only exception that the library throws on purpose. Its text names the call, the argument, its value and the fix.
class Error : public std::runtime_error {
public:
    Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
    [[nodiscard]] ErrorKind kind() const { return kind_; }

private:
    ErrorKind kind_;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
    throw Error(kind, concat(parts...));
}

// Rejects a bad argument of the public function named `call`.
template <typename... Parts>
[[noreturn]] void refuse(const char* call, const Parts&... parts) {
    fail(ErrorKind::kInvalidArgument, call, ": ", parts...);
}

}  // namespace gemmsmith
