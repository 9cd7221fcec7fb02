# A plain shared library that tvm-ffi loads. It links to neither Python, PyTorch nor CUDA.
find_package(Python REQUIRED COMPONENTS Interpreter)

# The package is located and not imported: importing it, as its own CMake file does, starts PyTorch.
execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
    OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${tvm_ffi_folder}/lib/libtvm_ffi.so")
    message(FATAL_ERROR "${Python_EXECUTABLE} has no tvm-ffi: pip install apache-tvm-ffi==0.1.9")
endif()

# Each file exports the functions of one subject.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(gemmsmith_python MODULE ${sources})
target_include_directories(gemmsmith_python SYSTEM PRIVATE ${tvm_ffi_folder}/include)
target_link_libraries(gemmsmith_python PRIVATE gemmsmith_internal ${tvm_ffi_folder}/lib/libtvm_ffi.so)
target_link_options(gemmsmith_python PRIVATE LINKER:--no-undefined)
# The exports only convert. More optimisation of their templates nearly doubles the time to build them.
target_compile_options(gemmsmith_python PRIVATE $<$<CONFIG:Release>:-O1>)
gemmsmith_precompile(gemmsmith_python <tvm/ffi/container/array.h> <tvm/ffi/container/tuple.h> <tvm/ffi/function.h>)
# No search path is needed: `import tvm_ffi` has already loaded libtvm_ffi.so, and the loader matches it by name.
set_target_properties(gemmsmith_python PROPERTIES SKIP_BUILD_RPATH ON)

if(SKBUILD AND NOT SKBUILD_STATE STREQUAL "editable")
    install(TARGETS gemmsmith_python LIBRARY DESTINATION gemmsmith COMPONENT python EXCLUDE_FROM_ALL)
else()
    set_target_properties(gemmsmith_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/gemmsmith)
endif()
