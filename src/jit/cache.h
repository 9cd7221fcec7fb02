// The entries of the disk cache.
//
// An entry is the file NAME-KEY.nvrtcVERSION.cubin. KEY is a hash of the source, the embedded headers, the target, the
// options and the patch. The compiler's version is outside KEY, so that entries can be found with no compiler at hand.
// The file holds the cubin and then a checksum of its own name and the cubin; cuobjdump reads it as it is.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "jit/files.h"
#include "jit/jit.h"
#include "jit/nvrtc.h"

namespace gemmsmith::jit {

struct EntryName {
    std::string stem;  // NAME-KEY
    CompilerVersion compiler;

    [[nodiscard]] std::string file_name() const;
    // Reads the name that the text starts with, so it also recognises an entry's lock and temporary files.
    static std::optional<EntryName> parse_prefix(std::string_view text);
};

std::string entry_stem(const KernelSource& source, std::string_view target);

// The first intact copy in any of the folders. Finding one counts as a cache hit.
std::optional<Binary> read_entry(const std::vector<Folder>& folders, const EntryName& name);

// Writes to the first folder that takes it. Returns the file's path, or "" when none does.
std::string write_entry(const std::vector<Folder>& folders, const EntryName& name, std::string_view cubin);

// The compilers that the folders have an entry from, newest first.
std::vector<CompilerVersion> cached_versions(const std::vector<Folder>& folders, const std::string& stem);

}  // namespace gemmsmith::jit
