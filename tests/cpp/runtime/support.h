// The driver and NVRTC are opened once in a process, so each of these tests runs in a child of its own.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/error.h"
#include "jit/jit.h"

namespace gemmsmith::test {

constexpr const char* kTarget = "sm_90a";

// Runs `body` in a child process. A failed expectation, a crash or a hang there fails `expect_success`.
pid_t start_child(const std::function<void()>& body);
void expect_success(pid_t child);
void in_child(const std::function<void()>& body);

// The test's own folder. At the start it is empty, and GEMMSMITH_CACHE_DIR is its subfolder "cache".
const std::filesystem::path& sandbox();

void run_isolated(void (*body)());

#define ISOLATED_TEST(suite, name)                    \
    void suite##name();                               \
    TEST(suite, name) {                               \
        ::gemmsmith::test::run_isolated(suite##name); \
    }                                                 \
    void suite##name()

void set_variable(const char* name, const std::string& value);
std::string read_bytes(const std::filesystem::path& path);
void write_bytes(const std::filesystem::path& path, std::string_view bytes);

// Expects an Error of that kind whose message has all of the words.
void expect_error(ErrorKind kind, std::initializer_list<std::string_view> words, const std::function<void()>& call);

struct TinyParameters {
    int* output;
    long long value;
};

// A kernel that includes an embedded header, and takes TinyParameters and up to 256 threads.
jit::KernelSource tiny_kernel(int variant = 0);

}  // namespace gemmsmith::test
