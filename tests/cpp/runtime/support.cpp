#include "support.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace gemmsmith::test {
namespace {

namespace fs = std::filesystem;

constexpr unsigned kSecondsUntilHung = 120;

fs::path sandbox_path;

// `leave` is exit, which lets the sanitizer look for leaks, or _exit.
pid_t start(const std::function<void()>& body, void (*leave)(int)) {
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
        alarm(kSecondsUntilHung);
        try {
            body();
        } catch (const std::exception& error) {
            ADD_FAILURE() << "unexpected exception: " << error.what();
        }
        std::fflush(nullptr);
        leave(::testing::Test::HasFailure() ? 1 : 0);
    }
    return child;
}

}  // namespace

pid_t start_child(const std::function<void()>& body) {
    return start(body, _exit);
}

void expect_success(pid_t child) {
    ASSERT_GT(child, 0) << "fork failed";
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0) << "a child process failed";
}

void in_child(const std::function<void()>& body) {
    expect_success(start_child(body));
}

const fs::path& sandbox() {
    return sandbox_path;
}

void run_isolated(void (*body)()) {
    std::string folder = fs::temp_directory_path() / "gemmsmith-test-XXXXXX";
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    sandbox_path = folder;
    fs::permissions(sandbox_path, fs::perms::group_exec | fs::perms::others_exec, fs::perm_options::add);
    const auto isolated = [body] {
        unsetenv("GEMMSMITH_ARCH");
        unsetenv("GEMMSMITH_NO_COMPILE");
        unsetenv("GEMMSMITH_NO_CUBIN_PATCH");
        set_variable("GEMMSMITH_CACHE_DIR", sandbox() / "cache");
        body();
    };
    expect_success(start(isolated, std::exit));
    fs::remove_all(sandbox_path);
}

void set_variable(const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
}

std::string read_bytes(const fs::path& path) {
    std::ostringstream bytes;
    bytes << std::ifstream(path, std::ios::binary).rdbuf();
    return bytes.str();
}

void write_bytes(const fs::path& path, std::string_view bytes) {
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << bytes;
}

void expect_error(ErrorKind kind, std::initializer_list<std::string_view> words, const std::function<void()>& call) {
    try {
        call();
        ADD_FAILURE() << "no error, where one should say: " << *words.begin();
    } catch (const Error& error) {
        const std::string_view message = error.what();
        EXPECT_EQ(error.kind(), kind) << message;
        for (const std::string_view word : words) {
            EXPECT_NE(message.find(word), std::string_view::npos) << "'" << word << "' is not in: " << message;
        }
    }
}

jit::KernelSource tiny_kernel(int variant) {
    return {.name = "tiny", .text = concat("constexpr int kVariant = ", variant, R"(;
#include "kernels/common/arithmetic.h"
struct Parameters { int* output; long long value; };
extern "C" __global__ __launch_bounds__(256) void tiny(const Parameters parameters) {
    *parameters.output = gemmsmith::ceil_div(parameters.value, 8) + kVariant;
})")};
}

}  // namespace gemmsmith::test
