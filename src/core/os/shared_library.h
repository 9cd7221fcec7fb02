#pragma once

#include <string>

namespace gemmsmith {

// A shared library that is opened at run time and stays loaded.
class SharedLibrary {
public:
    // `name` is a path, or a file name for the loader to search for. Failure is reported by `is_open` and `problem`.
    static SharedLibrary open(const std::string& name);
    // The same, but only if the process has it already.
    static SharedLibrary find_loaded(const std::string& name);

    [[nodiscard]] bool is_open() const { return handle_ != nullptr; }
    [[nodiscard]] const std::string& problem() const { return problem_; }  // in the loader's words
    [[nodiscard]] std::string path() const;

    // False when the library has no such symbol.
    template <typename Function>
    bool bind(Function*& function, const char* name) const {
        function = reinterpret_cast<Function*>(symbol(name));
        return function != nullptr;
    }

private:
    SharedLibrary(const std::string& name, int flags);
    [[nodiscard]] void* symbol(const char* name) const;

    void* handle_;
    std::string problem_;
};

}  // namespace gemmsmith
