#pragma once

#include <dlfcn.h>
#include <link.h>

#include <string>

namespace gemmsmith {

// What `doctor` prints about one of CUDA's libraries.
struct LibraryReport {
    std::string path;     // "" when it was not found
    std::string version;  // such as "12.8"
    std::string problem;  // why it cannot be used, or ""
    std::string fix;
};

// A shared library that is opened at run time and stays loaded.
class SharedLibrary {
public:
    // `name` is a path, or a file name for the loader to search for. Failure is reported by `is_open` and `problem`.
    explicit SharedLibrary(const std::string& name, bool only_if_loaded = false)
        : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | (only_if_loaded ? RTLD_NOLOAD : 0))) {
        if (handle_ == nullptr) {
            const char* problem = dlerror();
            problem_ = problem == nullptr ? name + " is not loaded" : problem;
        }
    }

    [[nodiscard]] bool is_open() const { return handle_ != nullptr; }
    [[nodiscard]] const std::string& problem() const { return problem_; }  // in the loader's words

    [[nodiscard]] std::string path() const {
        const link_map* map = nullptr;
        return is_open() && dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
    }

    // False when the library has no such symbol.
    template <typename Function>
    bool bind(Function*& function, const char* name) const {
        function = reinterpret_cast<Function*>(is_open() ? dlsym(handle_, name) : nullptr);
        return function != nullptr;
    }

private:
    void* handle_;
    std::string problem_;
};

}  // namespace gemmsmith
