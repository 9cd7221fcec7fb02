// Exports a function to Python, where it is `gemmsmith._native.NAME`.
#pragma once

#include <tvm/ffi/error.h>
#include <tvm/ffi/function.h>

#include <utility>

#include "core/error.h"

namespace gemmsmith::python {

template <auto function>
struct Exported;

// Raises our errors as RuntimeError. They carry no C++ backtrace, since the message says all that a caller can use.
template <typename Result, typename... Arguments, Result (*function)(Arguments...)>
struct Exported<function> {
    static Result call(Arguments... arguments) {
        try {
            return function(std::forward<Arguments>(arguments)...);
        } catch (const Error& error) {
            throw tvm::ffi::Error("RuntimeError", error.what(), "");
        }
    }
};

}  // namespace gemmsmith::python

// The function runs without the GIL. tvm-ffi takes it again for a Python callback, on any thread.
#define GEMMSMITH_EXPORT(name, function) \
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, ::gemmsmith::python::Exported<function>::call)
