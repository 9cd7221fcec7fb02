// Hands the source of a kernel to Python.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include "jit/compile.h"

namespace gemmsmith::python {

using Record = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;

// A kernel is more than its name and text: it may ask for a cubin patch, for one. So Python gets functions that hold
// the whole source, and they give the cubin and the cache entry that a launch gets.
inline Record to_record(const jit::KernelSource& source) {
    const auto compile = [source](const std::string& target) {
        const jit::Compilation compilation = jit::compile(source, target);
        return Record{{"cubin", tvm::ffi::Bytes(compilation.cubin)}, {"log", compilation.log}};
    };
    const auto cache = [source](const std::string& target) { jit::find_or_compile(source, target); };
    return {{"name", source.name},
            {"text", source.text},
            {"compile", tvm::ffi::Function::FromTyped(compile)},
            {"cache", tvm::ffi::Function::FromTyped(cache)}};
}

}  // namespace gemmsmith::python
