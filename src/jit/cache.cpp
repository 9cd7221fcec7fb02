#include "jit/cache.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <functional>

#include "core/error.h"
#include "core/settings.h"
#include "jit/compile.h"
#include "jit/embedded.h"

namespace gemmsmith::jit {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";
constexpr std::size_t kHashDigits = 32;
constexpr std::size_t kLongestName = 160;  // keeps file names within 255 bytes
constexpr std::string_view kCompilerLabel = ".nvrtc";

// 128-bit FNV-1a. It guards against accidents only: read_file decides whose files are trusted.
class Hash {
public:
    // The length goes in too, so that text cannot move from one field to the next unnoticed.
    Hash& add(std::string_view field) {
        add_bytes(std::to_string(field.size()) + ':');
        add_bytes(field);
        return *this;
    }

    [[nodiscard]] std::string hex() const {
        std::string digits(kHashDigits, '0');
        for (std::size_t i = 0; i < kHashDigits; ++i) {
            digits[i] = kHexDigits[static_cast<std::size_t>(state_ >> (4 * i)) & 15];
        }
        return digits;
    }

private:
    void add_bytes(std::string_view bytes) {
        constexpr __uint128_t kPrime = (__uint128_t{1} << 88) + 0x13b;
        for (const char byte : bytes) {
            state_ = (state_ ^ static_cast<unsigned char>(byte)) * kPrime;
        }
    }

    __uint128_t state_ = (__uint128_t{0x6c62272e07bb0142} << 64) + 0x62b821756295c58d;
};

std::string checksum(const std::string& file_name, std::string_view cubin) {
    return Hash().add(file_name).add(cubin).hex();
}

bool is_name_letter(unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
}

bool is_stem(std::string_view text) {
    if (text.size() <= kHashDigits) {
        return false;
    }
    const std::size_t key = text.size() - kHashDigits;
    return std::ranges::all_of(text.substr(0, key - 1), is_name_letter) && text[key - 1] == '-' &&
           text.find_first_not_of(kHexDigits, key) == std::string_view::npos;
}

}  // namespace

std::string EntryName::file_name() const {
    return concat(stem, kCompilerLabel, compiler, ".cubin");
}

std::optional<EntryName> EntryName::parse_prefix(std::string_view text) {
    const std::size_t label = text.find(kCompilerLabel);
    if (label == std::string_view::npos || !is_stem(text.substr(0, label))) {
        return std::nullopt;
    }
    EntryName name{.stem = std::string(text.substr(0, label))};
    const char* end = text.data() + text.size();
    const char* dot = std::from_chars(text.data() + label + kCompilerLabel.size(), end, name.compiler.major).ptr;
    if (dot != end) {
        std::from_chars(dot + 1, end, name.compiler.minor);
    }
    return text.starts_with(name.file_name()) ? std::optional(name) : std::nullopt;
}

std::string entry_stem(const KernelSource& source, std::string_view target) {
    Hash key;
    key.add(source.name).add(source.text).add(embedded_fingerprint()).add(source.patch.key);
    for (const std::string& option : compile_options(target)) {
        key.add(option);
    }
    std::string name = source.name.substr(0, kLongestName);
    std::ranges::replace_if(name, std::not_fn(is_name_letter), '_');
    return name + '-' + key.hex();
}

std::optional<Binary> read_entry(const std::vector<Folder>& folders, const EntryName& name) {
    const std::string file_name = name.file_name();
    for (const Folder& folder : folders) {
        const std::optional<std::string> bytes = read_file(folder, file_name);
        if (!bytes || bytes->size() <= kHashDigits) {
            continue;
        }
        std::string cubin = bytes->substr(0, bytes->size() - kHashDigits);
        if (bytes->ends_with(checksum(file_name, cubin))) {
            ++counters.cache_hits;
            return Binary{.cubin = std::move(cubin), .file = concat(folder.path, '/', file_name)};
        }
    }
    return std::nullopt;
}

std::string write_entry(const std::vector<Folder>& folders, const EntryName& name, std::string_view cubin) {
    const std::string file_name = name.file_name();
    const std::string bytes = std::string(cubin) + checksum(file_name, cubin);
    for (const Folder& folder : folders) {
        if (make_writable_folder(folder) && write_file_atomically(folder, file_name, bytes)) {
            return concat(folder.path, '/', file_name);
        }
    }
    return "";
}

std::vector<CompilerVersion> cached_versions(const std::vector<Folder>& folders, const std::string& stem) {
    std::vector<CompilerVersion> versions;
    for (const Folder& folder : folders) {
        for (const std::string& file : file_names_in(folder.path)) {
            const auto name = file.starts_with(stem) ? EntryName::parse_prefix(file) : std::nullopt;
            if (name && name->file_name() == file) {
                versions.push_back(name->compiler);
            }
        }
    }
    std::ranges::sort(versions, std::greater());
    return versions;
}

}  // namespace gemmsmith::jit
