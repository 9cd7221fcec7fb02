#include "cubin.h"

#include <elf.h>

#include <cstdint>
#include <cstring>
#include <string_view>

namespace stand_in {
namespace {

template <typename T>
T read_at(const char* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof(T));
    return value;
}

// A kernel's section is a list of records: a format byte, an attribute byte, then a 16-bit value or payload size.
KernelInfo read_attributes(const char* record, const char* end) {
    constexpr char kFormatWithPayload = 4;
    constexpr char kMaxThreads = 0x05;
    constexpr char kParameter = 0x17;  // the size of the whole bank would count the padding before an aligned struct
    KernelInfo info;
    while (record < end) {
        const auto value = read_at<std::uint16_t>(record + 2);
        if (record[1] == kMaxThreads) {
            info.max_threads = read_at<std::uint32_t>(record + 4);
        } else if (record[1] == kParameter) {
            info.parameter_bytes = read_at<std::uint32_t>(record + 12) >> 18;
        }
        record += 4 + (record[0] == kFormatWithPayload ? value : 0);
    }
    return info;
}

}  // namespace

std::optional<Cubin> read_cubin(const void* image) {
    const auto* bytes = static_cast<const char*>(image);
    if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) {
        return std::nullopt;
    }
    const auto header = read_at<Elf64_Ehdr>(bytes);
    if (header.e_machine != EM_CUDA) {
        return std::nullopt;
    }
    const auto section = [&](std::size_t index) {
        return read_at<Elf64_Shdr>(bytes + header.e_shoff + index * header.e_shentsize);
    };
    const int capability_shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
    Cubin cubin{.capability = static_cast<int>(header.e_flags >> capability_shift & 0xff)};
    constexpr std::string_view kPrefix = ".nv.info.";
    for (std::size_t index = 0; index < header.e_shnum; ++index) {
        const Elf64_Shdr found = section(index);
        const std::string name = bytes + section(header.e_shstrndx).sh_offset + found.sh_name;
        if (name.starts_with(kPrefix)) {
            const char* start = bytes + found.sh_offset;
            cubin.kernels[name.substr(kPrefix.size())] = read_attributes(start, start + found.sh_size);
        }
    }
    return cubin;
}

}  // namespace stand_in
