// Exports a function to Python, where it is `gemmsmith._ffi.native.NAME`.
#pragma once

#include <tvm/ffi/error.h>
#include <tvm/ffi/function.h>

#include <new>
#include <utility>

#include "core/error.h"

namespace gemmsmith::python {

template <auto function>
struct Exported;

// The name under which _ffi/native.py registers torch.OutOfMemoryError with tvm-ffi.
inline constexpr const char* kOutOfMemoryError = "gemmsmith.OutOfMemoryError";

// Raises our errors as RuntimeError, or its subclass for a lack of memory. They carry no C++ backtrace, since the
// message says all that a caller can use.
template <typename Result, typename... Arguments, Result (*function)(Arguments...)>
struct Exported<function> {
    static Result call(Arguments... arguments) {
        try {
            return function(std::forward<Arguments>(arguments)...);
        } catch (const Error& error) {
            const bool lacks_memory = error.kind() == ErrorKind::kOutOfMemory;
            throw tvm::ffi::Error(lacks_memory ? kOutOfMemoryError : "RuntimeError", error.what(), "");
        } catch (const std::bad_alloc&) {
            throw tvm::ffi::Error(kOutOfMemoryError, "gemmsmith: the host is out of memory. Make smaller calls.", "");
        }
    }
};

// Converting the arguments is most of an export's code, and takes a second to compile. Here it depends on the
// function's type alone, so exports with one signature share it. The result lives as long as the process.
template <typename Pointer>
[[gnu::noinline]] const tvm::ffi::Function& with_conversions(Pointer function, const char* name) {
    return *new tvm::ffi::Function(tvm::ffi::Function::FromTyped(std::move(function), name));
}

}  // namespace gemmsmith::python

// The function runs without the GIL. tvm-ffi takes it again for a Python callback, on any thread.
#define GEMMSMITH_EXPORT(name, function)                                                                  \
    extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* arguments, int32_t count,  \
                                                       TVMFFIAny* result) {                               \
        TVM_FFI_SAFE_CALL_BEGIN();                                                                        \
        static const auto& exported =                                                                     \
            ::gemmsmith::python::with_conversions(&::gemmsmith::python::Exported<function>::call, #name); \
        exported.CallPacked(reinterpret_cast<const ::tvm::ffi::AnyView*>(arguments), count,               \
                            reinterpret_cast<::tvm::ffi::Any*>(result));                                  \
        TVM_FFI_SAFE_CALL_END();                                                                          \
    }
