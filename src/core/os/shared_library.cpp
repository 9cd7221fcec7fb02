#include "core/os/shared_library.h"

#include <dlfcn.h>
#include <link.h>

namespace gemmsmith {

SharedLibrary::SharedLibrary(const std::string& name, int flags)
    : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | flags)) {
    if (handle_ == nullptr) {
        const char* problem = dlerror();
        problem_ = problem == nullptr ? name + " is not loaded" : problem;
    }
}

SharedLibrary SharedLibrary::open(const std::string& name) {
    return {name, 0};
}

SharedLibrary SharedLibrary::find_loaded(const std::string& name) {
    return {name, RTLD_NOLOAD};
}

std::string SharedLibrary::path() const {
    const link_map* map = nullptr;
    return is_open() && dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void* SharedLibrary::symbol(const char* name) const {
    return is_open() ? dlsym(handle_, name) : nullptr;
}

}  // namespace gemmsmith
