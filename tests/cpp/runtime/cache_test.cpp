// The disk cache, with the real NVRTC.
#include <pwd.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <set>
#include <thread>

#include "core/os/environment.h"
#include "core/settings.h"
#include "jit/cache.h"
#include "jit/cache_folders.h"
#include "jit/files.h"
#include "support.h"

namespace gemmsmith::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

jit::Binary get(int variant = 0) {
    return jit::find_or_compile(tiny_kernel(variant), kTarget);
}

fs::path cache() {
    return sandbox() / "cache";
}

fs::path entry_path() {
    return cache() / jit::EntryName{jit::entry_stem(tiny_kernel(), kTarget), jit::nvrtc().version}.file_name();
}

// Permissions do not bind root, so root becomes another user.
void as_ordinary_user(const std::function<void()>& body) {
    in_child([&] {
        constexpr uid_t kNobody = 65534;
        if (geteuid() == 0) {
            ASSERT_EQ(setgid(kNobody), 0);
            ASSERT_EQ(setuid(kNobody), 0);
        }
        body();
    });
}

ISOLATED_TEST(Cache, CompilesOnceAndCounts) {
    const jit::Binary first = get();
    const jit::Binary second = get();
    EXPECT_TRUE(first.compiled);
    EXPECT_TRUE(first.cubin.starts_with("\177ELF"));
    EXPECT_FALSE(second.compiled);
    EXPECT_EQ(second.cubin, first.cubin);
    EXPECT_EQ(second.file, first.file);
    EXPECT_EQ(counters.compiled, 1);
    EXPECT_EQ(counters.cache_hits, 1);
    EXPECT_GT(counters.compile_us, 0);
    EXPECT_EQ(jit::file_names_in(cache()), std::vector<std::string>{entry_path().filename()});
}

ISOLATED_TEST(Cache, SourceTargetAndCompilerEachMakeANewEntry) {
    const std::string stem = jit::entry_stem(tiny_kernel(), kTarget);
    const std::string other =
        jit::write_entry({{.path = cache()}}, {stem, {.major = 12, .minor = 99}}, "another compiler's");
    const std::set files = {other, get(0).file, get(1).file, jit::find_or_compile(tiny_kernel(), "sm_80").file};
    EXPECT_EQ(files.size(), 4);
    EXPECT_EQ(counters.compiled, 3);
}

ISOLATED_TEST(Cache, EightProcessesOnAColdCacheCompileOnce) {
    jit::nvrtc();
    std::vector<pid_t> children(8);
    for (std::size_t i = 0; i < children.size(); ++i) {
        children[i] = start_child([i] {
            const jit::Binary binary = get();
            write_bytes(sandbox() / "cubins" / std::to_string(i), binary.cubin);
            if (binary.compiled) {
                write_bytes(sandbox() / "compilers" / std::to_string(i), "");
            }
        });
    }
    for (const pid_t child : children) {
        expect_success(child);
    }
    EXPECT_EQ(jit::file_names_in(sandbox() / "compilers").size(), 1);
    EXPECT_EQ(jit::file_names_in(cache()).size(), 1);
    for (std::size_t i = 0; i < children.size(); ++i) {
        EXPECT_EQ(read_bytes(sandbox() / "cubins" / std::to_string(i)), get().cubin);
    }
}

ISOLATED_TEST(Cache, ThreadsCompileEachKernelOnce) {
    std::vector<std::string> cubins(12);
    {
        std::vector<std::jthread> threads(12);
        for (int i = 0; i < 12; ++i) {
            threads[i] = std::jthread([&cubins, i] { cubins[i] = get(i % 3).cubin; });
        }
    }
    EXPECT_EQ(counters.compiled, 3);
    for (int i = 0; i < 12; ++i) {
        EXPECT_EQ(cubins[i], get(i % 3).cubin);
    }
}

ISOLATED_TEST(Cache, RebuildsADamagedEntry) {
    const jit::Binary good = get();
    const std::string bytes = read_bytes(good.file);
    std::vector<std::string> damaged = {"", bytes.substr(0, 20), bytes.substr(0, bytes.size() - 1), bytes + "x",
                                        read_bytes(get(1).file)};
    for (const std::size_t position : {std::size_t{0}, bytes.size() / 2, bytes.size() - 1}) {
        damaged.emplace_back(bytes)[position] ^= 4;
    }
    for (const std::string& content : damaged) {
        write_bytes(good.file, content);
        const jit::Binary rebuilt = get();
        EXPECT_TRUE(rebuilt.compiled);
        EXPECT_EQ(rebuilt.cubin, good.cubin);
        EXPECT_FALSE(get().compiled);
    }
}

ISOLATED_TEST(Cache, SurvivesOtherThingsInAnEntrysPlace) {
    fs::create_directories(entry_path());
    EXPECT_EQ(get().file, "");
    fs::remove(entry_path());
    ASSERT_EQ(mkfifo(entry_path().c_str(), 0644), 0);
    EXPECT_TRUE(get().compiled);
    EXPECT_FALSE(get().compiled);
}

ISOLATED_TEST(Cache, AnotherUserReadsAReadOnlyCacheAndCompilesTheRest) {
    umask(077);
    const fs::path folder = sandbox() / "image" / "kernels";
    set_variable("GEMMSMITH_CACHE_DIR", folder);
    const jit::Binary warmed = get();
    fs::permissions(folder, fs::perms::owner_write, fs::perm_options::remove);
    as_ordinary_user([&] {
        EXPECT_EQ(get().cubin, warmed.cubin);
        EXPECT_EQ(counters.cache_hits, 1);
        const jit::Binary unsaved = get(1);
        EXPECT_TRUE(unsaved.cubin.starts_with("\177ELF"));
        EXPECT_EQ(unsaved.file, "");
        EXPECT_FALSE(jit::list_cache().at(0).writable);
        EXPECT_EQ(jit::clear_cache().at(0).entries, 0);
    });
    fs::permissions(folder, fs::perms::owner_write, fs::perm_options::add);
    EXPECT_EQ(jit::file_names_in(folder).size(), 1);
}

ISOLATED_TEST(Cache, SearchesEveryFolderAndWritesTheFirstWritable) {
    const jit::Binary warmed = get(0);
    write_bytes(get(1).file, "damaged");
    const fs::path open = sandbox() / "open";
    fs::create_directory(open);
    fs::permissions(open, fs::perms::all);
    fs::permissions(cache(), fs::perms::owner_write, fs::perm_options::remove);
    as_ordinary_user([&] {
        set_variable("GEMMSMITH_CACHE_DIR", concat(cache().string(), "::", open.string(), ':', open.string(), "/last"));
        EXPECT_EQ(get(0).file, warmed.file);
        EXPECT_EQ(fs::path(get(1).file).parent_path(), open);
        EXPECT_FALSE(get(1).compiled);
        EXPECT_FALSE(fs::exists(open / "last"));
    });
    fs::permissions(cache(), fs::perms::owner_write, fs::perm_options::add);
}

ISOLATED_TEST(Cache, AFullDiskOnlyCostsTime) {
    std::signal(SIGXFSZ, SIG_IGN);
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit full = {.rlim_cur = 100, .rlim_max = usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &full);
    const jit::Binary unsaved = get();
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_EQ(unsaved.file, "");
    EXPECT_TRUE(jit::file_names_in(cache()).empty());
    EXPECT_EQ(unsaved.cubin, get().cubin);
}

ISOLATED_TEST(Cache, NothingRecompilesAfterTheInstallAndTheCacheMove) {
    const auto run_from = [](const fs::path& install) {
        in_child([&] {
            fs::current_path(install);
            set_variable("GEMMSMITH_CACHE_DIR", install / "cache");
            execl((install / "program").c_str(), "program", nullptr);
            FAIL() << "could not run the copy";
        });
    };
    fs::create_directory(sandbox() / "old");
    fs::copy_file(GEMMSMITH_CACHE_USER, sandbox() / "old" / "program");
    run_from(sandbox() / "old");
    ASSERT_EQ(jit::file_names_in(sandbox() / "old" / "cache").size(), 1);
    fs::rename(sandbox() / "old", sandbox() / "new");
    set_variable("GEMMSMITH_NO_COMPILE", "1");
    run_from(sandbox() / "new");
}

// Starts a process that takes the entry's lock and is then stopped.
pid_t start_stopped_holder() {
    fs::create_directory(cache());
    const pid_t holder = start_child([] {
        const jit::FileLock lock(entry_path());
        std::raise(SIGSTOP);
    });
    waitpid(holder, nullptr, WUNTRACED);
    EXPECT_TRUE(jit::FileLock(entry_path()).held_by_another());
    return holder;
}

ISOLATED_TEST(Cache, ALockDiesWithItsHolder) {
    const pid_t holder = start_stopped_holder();
    kill(holder, SIGKILL);
    waitpid(holder, nullptr, 0);
    EXPECT_FALSE(jit::FileLock(entry_path()).held_by_another());
    EXPECT_TRUE(get().compiled);
}

ISOLATED_TEST(Cache, AStoppedHolderIsNotAwaitedForEver) {
    const pid_t holder = start_stopped_holder();
    EXPECT_TRUE(get().compiled);
    kill(holder, SIGKILL);
    waitpid(holder, nullptr, 0);
}

ISOLATED_TEST(Cache, WorksInAChildForkedDuringACompile) {
    const fs::path lock = entry_path().string() + std::string(jit::kLockSuffix);
    std::jthread compiler([](const std::stop_token& stop) {
        const jit::Binary binary = get(0);
        // A thread that frees much or exits takes ASan's own locks, which a fork would leave locked.
        while (!stop.stop_requested()) {
            std::this_thread::sleep_for(1ms);
        }
    });
    while (!fs::exists(lock) && counters.compiled == 0) {
        std::this_thread::sleep_for(100us);
    }
    in_child([] {
        EXPECT_FALSE(get(0).compiled);
        EXPECT_TRUE(get(1).compiled);
    });
}

ISOLATED_TEST(Cache, NoCompileTurnsAMissIntoAnError) {
    const jit::Binary warmed = get(0);
    set_variable("GEMMSMITH_NO_COMPILE", "1");
    EXPECT_EQ(get(0).cubin, warmed.cubin);
    expect_error(ErrorKind::kUnavailable, {"tiny", "GEMMSMITH_NO_COMPILE", "warmup --arch sm_90a", cache().native()},
                 [] { get(1); });
    write_bytes(warmed.file, "");
    expect_error(ErrorKind::kUnavailable, {"damaged"}, [] { get(0); });
    EXPECT_EQ(counters.compiled, 1);
}

ISOLATED_TEST(Cache, AWarmCacheNeedsNoCompiler) {
    in_child([] { get(0); });
    set_variable("GEMMSMITH_NVRTC", sandbox() / "absent.so");
    EXPECT_FALSE(get(0).compiled);
    expect_error(ErrorKind::kUnavailable, {"not in the cache", "absent.so", "pip install"}, [] { get(1); });
}

ISOLATED_TEST(Cache, ListsAndClearsOnlyItsOwnFiles) {
    EXPECT_TRUE(jit::list_cache().at(0).writable);
    EXPECT_FALSE(fs::exists(cache()));
    const std::string first = get(0).file;
    const auto bytes = static_cast<std::int64_t>(fs::file_size(first) + fs::file_size(get(1).file));
    write_bytes(first + ".partAbc123", "\177ELF5");
    write_bytes(first + ".lock", "");
    const std::string name = fs::path(first).filename();
    const std::set<std::string> foreign = {"notes.txt",
                                           "mine.cubin",
                                           "mine.nvrtc13.0.cubin",
                                           ".nvrtc",
                                           name + ".backup",
                                           name + ".partial",
                                           name + ".partial.txt",
                                           name + ".partOfDocs",
                                           "old-" + name,
                                           "copy of " + name,
                                           fs::path(get(1).file + ".lock").filename()};
    for (const std::string& file : foreign) {
        write_bytes(cache() / file, "keep");
    }
    for (const auto& folders : {jit::list_cache(), jit::clear_cache()}) {
        EXPECT_EQ(folders.at(0).path, cache());
        EXPECT_EQ(folders.at(0).entries, 2);
        EXPECT_EQ(folders.at(0).bytes, bytes + 5);
    }
    const std::vector<std::string> left = jit::file_names_in(cache());
    EXPECT_EQ(std::set(left.begin(), left.end()), foreign);
}

using Folders = std::vector<std::string>;

Folders cache_paths() {
    Folders paths;
    for (const jit::Folder& folder : jit::cache_folders()) {
        paths.push_back(folder.path);
    }
    return paths;
}

// Returns the default folder, which does not exist yet.
fs::path use_default_folder() {
    unsetenv("GEMMSMITH_CACHE_DIR");
    unsetenv("XDG_CACHE_HOME");
    set_variable("HOME", sandbox() / "home");
    return sandbox() / "home" / ".cache" / "gemmsmith";
}

void use_deep_gemm_folder(const fs::path& folder) {
    jit::add_deep_gemm_cache_folder();
    set_variable("DG_JIT_CACHE_DIR", folder);
}

unsigned mode_of(const fs::path& path) {
    return static_cast<unsigned>(fs::status(path).permissions());
}

constexpr uid_t kStranger = 54321;

ISOLATED_TEST(Cache, OnlyItsOwnerMayWriteToItUnderAnyUmask) {
    for (const mode_t mask : {0, 02, 0277}) {
        umask(mask);
        const fs::path named = sandbox() / "image" / "kernels";
        set_variable("GEMMSMITH_CACHE_DIR", named);
        EXPECT_EQ(mode_of(get().file), 0644);
        EXPECT_EQ(mode_of(named), 0755);
        EXPECT_EQ(mode_of(named.parent_path()), 0755);

        const fs::path own = use_default_folder();
        EXPECT_EQ(mode_of(get().file), 0600);
        use_deep_gemm_folder(sandbox() / "vllm" / "deep_gemm");
        EXPECT_EQ(mode_of(get(1).file), 0600);
        for (const fs::path& folder : {own, own.parent_path(), sandbox() / "vllm", sandbox() / "vllm" / "deep_gemm"}) {
            EXPECT_EQ(mode_of(folder), 0700) << folder;
        }
        unsetenv("DG_JIT_CACHE_DIR");
        for (const char* folder : {"image", "home", "vllm"}) {
            fs::remove_all(sandbox() / folder);
        }
    }
}

ISOLATED_TEST(Cache, ClosesADefaultFolderThatIsTooOpenAndRunsNothingPlantedThere) {
    const fs::path folder = use_default_folder();
    const fs::path entry = get().file;
    for (const mode_t mode : {0777, 0775, 0755}) {
        chmod(folder.c_str(), mode);
        EXPECT_FALSE(get().compiled);
        EXPECT_EQ(mode_of(folder), 0700);
    }
    chmod(entry.c_str(), 0666);
    EXPECT_TRUE(get().compiled);
    fs::rename(entry, sandbox() / "download");
    fs::create_symlink(sandbox() / "download", entry);
    EXPECT_TRUE(get().compiled);
    if (chown(entry.c_str(), kStranger, 0) == 0) {
        EXPECT_TRUE(get().compiled);
    }
    EXPECT_FALSE(get().compiled);
}

ISOLATED_TEST(Cache, LeavesAnotherUsersDefaultFolderAlone) {
    const fs::path folder = use_default_folder();
    get();
    if (chown(folder.c_str(), kStranger, 0) != 0) {
        return;  // only root can set this up
    }
    const jit::Binary binary = get();
    EXPECT_TRUE(binary.compiled);
    EXPECT_EQ(binary.file, "");
    EXPECT_FALSE(jit::clear_cache().at(0).trusted);
    EXPECT_EQ(jit::file_names_in(folder).size(), 1);
}

ISOLATED_TEST(Cache, ClosesDeepGemmsFolderOnlyIfItIsOursAlone) {
    const fs::path own = use_default_folder();
    const fs::path folder = sandbox() / "deep_gemm";
    use_deep_gemm_folder(folder);
    get();
    chmod(folder.c_str(), 0777);
    EXPECT_FALSE(get().compiled);
    EXPECT_EQ(mode_of(folder), 0700);

    write_bytes(folder / "another program's", "");
    chmod(folder.c_str(), 0777);
    EXPECT_EQ(fs::path(get().file).parent_path(), own);
    EXPECT_EQ(mode_of(folder), 0777);
}

ISOLATED_TEST(Cache, ANamedFolderTrustsOtherUsersUnlessAnybodyCanWriteToIt) {
    if (chown(get().file.c_str(), kStranger, 0) != 0) {
        return;  // only root can set this up
    }
    chmod(cache().c_str(), 0775);
    EXPECT_FALSE(get().compiled);
    chmod(cache().c_str(), 0777);
    EXPECT_TRUE(get().compiled);
    EXPECT_FALSE(get().compiled);
}

ISOLATED_TEST(Cache, ExpandsTheHomeFolderInEveryVariable) {
    set_variable("HOME", "/absent");
    set_variable("GEMMSMITH_CACHE_DIR", "~/a:~:$HOME/b:${HOME}/c:~root/d:e/~");
    use_deep_gemm_folder("~/f");
    const std::string roots = concat(getpwnam("root")->pw_dir, "/d");
    EXPECT_EQ(cache_paths(), (Folders{"/absent/a", "/absent", "/absent/b", "/absent/c", roots, "e/~", "/absent/f"}));
    set_variable("GEMMSMITH_CACHE_DIR", "~no such user/a");
    expect_error(ErrorKind::kInvalidArgument, {"GEMMSMITH_CACHE_DIR", "'~no such user/a'"}, cache_paths);
    unsetenv("GEMMSMITH_CACHE_DIR");
    set_variable("XDG_CACHE_HOME", "~/g");
    EXPECT_EQ(cache_paths().back(), "/absent/g/gemmsmith");
}

ISOLATED_TEST(Cache, FindsTheDefaultFolder) {
    set_variable("GEMMSMITH_CACHE_DIR", ":");
    set_variable("XDG_CACHE_HOME", "/xdg");
    set_variable("HOME", "/absent/user");
    EXPECT_EQ(cache_paths(), Folders{"/xdg/gemmsmith"});
    unsetenv("XDG_CACHE_HOME");
    EXPECT_EQ(cache_paths(), Folders{"/absent/user/.cache/gemmsmith"});
    unsetenv("HOME");
    const passwd* user = getpwuid(geteuid());
    EXPECT_EQ(home_folder(), user == nullptr ? "" : user->pw_dir);
}

ISOLATED_TEST(Cache, WorksForAUserWithNoHome) {
    jit::nvrtc();
    constexpr uid_t kUnlistedUser = 1234567;
    in_child([] {
        unsetenv("HOME");
        unsetenv("XDG_CACHE_HOME");
        if (setuid(kUnlistedUser) == 0) {
            unsetenv("GEMMSMITH_CACHE_DIR");
            ASSERT_TRUE(jit::cache_folders().empty());
        }
        EXPECT_TRUE(get().compiled);
    });
}

}  // namespace
}  // namespace gemmsmith::test
