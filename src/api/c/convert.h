// From the C interface's structs to the library's own. `call` and `name` are for messages.
#pragma once

#include <cstddef>
#include <optional>
#include <type_traits>

#include "core/call_context.h"
#include "core/error.h"
#include "core/tensor.h"
#include "gemmsmith/gemmsmith.h"

namespace gemmsmith::c_api {

template <typename T>
T& required(const char* call, const char* name, T* pointer) {
    if (pointer == nullptr) {
        refuse(call, name, " is NULL, but it is required.");
    }
    return *pointer;
}

// An option that is passed by pointer, where NULL means none.
template <typename T>
std::optional<T> to_optional(const T* pointer) {
    return pointer != nullptr ? std::optional(*pointer) : std::nullopt;
}

// An option for which 0 means none.
inline std::optional<std::int64_t> unless_zero(std::int64_t value) {
    return value != 0 ? std::optional(value) : std::nullopt;
}

Tensor to_tensor(const char* call, const char* name, const gemmsmith_tensor* tensor);
std::optional<Tensor> to_optional_tensor(const char* call, const char* name, const gemmsmith_tensor* tensor);
CallContext to_context(const char* call, const gemmsmith_context* context);

// The `size` that a size-tagged struct starts with, if any release could have such a struct.
std::size_t tagged_size(const char* call, const char* name, const void* theirs);

void copy_tagged(const char* call, const char* name, const void* theirs, void* ours, std::size_t our_size);

// Reads a size-tagged struct of any release, or NULL. Fields that it lacks are 0. Fields that this release lacks must
// be 0, since ignoring one would give a wrong result.
template <typename Struct>
Struct read_tagged(const char* call, const char* name, const Struct* theirs) {
    static_assert(std::has_unique_object_representations_v<Struct>, "padding could not be told from a later field");
    Struct ours{};
    if (theirs != nullptr) {
        copy_tagged(call, name, theirs, &ours, sizeof(ours));
    }
    return ours;
}

}  // namespace gemmsmith::c_api
