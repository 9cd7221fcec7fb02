#include "ops/args/group_layout.h"

#include <algorithm>
#include <ostream>

#include "core/settings.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith::ops {

void require_layout_fits(const Argument& layout, const char* form, std::int64_t size, const Argument& source) {
    layout.require(1, form, {DType::kInt32}, source);
    if (layout.columns() != size) {
        refuse(layout.call(), layout.name(), " has shape ", layout.shape(), ", but must be ", form, ", and ",
               source.name(), " is ", source.shape(), ". Pass ", size, " entries.");
    }
}

const std::int32_t* checked_entries(const Argument& layout, const Outputs& outputs) {
    layout.require_contiguous_rows();
    return static_cast<const std::int32_t*>(outputs.input(layout).data);
}

Groups checked_groups(Grouping kind, std::int64_t count, const Argument& layout, const Outputs& outputs) {
    return {.kind = kind,
            .count = count,
            .layout = checked_entries(layout, outputs),
            .alignment = settings.contiguous_alignment};
}

std::ostream& operator<<(std::ostream& out, Bounds bounds) {
    if (bounds.least != bounds.most) {
        out << "from " << bounds.least << " to ";
    }
    return out << bounds.most;
}

bool said_to_be_padded(const char* call, const KGroups& groups, KAlignment alignment, std::int64_t block_size) {
    const bool padded = groups.use_psum_layout && groups.use_padded_sf_layout.value_or(false);
    if (padded && alignment.value % block_size != 0) {
        refuse(call, "use_padded_sf_layout is on, but ", alignment.name, " is ", alignment.value, ", which blocks of ",
               block_size, " do not fill. Use an alignment that is a multiple of ", block_size, ", or compact scales.");
    }
    return padded;
}

bool may_be_padded(const KGroups& groups, std::int64_t alignment, std::int64_t block_size) {
    return groups.use_psum_layout && !groups.use_padded_sf_layout.has_value() && alignment % kScaleBlock == 0 &&
           alignment % block_size == 0 && alignment != block_size;
}

std::optional<HostLengths> checked_lengths(const KGroups& groups, std::int64_t count, const Argument& source,
                                           KAlignment alignment, std::int64_t block_size) {
    const char* call = source.call();
    const bool padded = said_to_be_padded(call, groups, alignment, block_size);
    if (groups.ks_cpu.empty()) {
        return std::nullopt;
    }
    if (std::ssize(groups.ks_cpu) != count) {
        refuse(call, "ks_cpu has ", groups.ks_cpu.size(), " lengths, but ", source.name(), " is ", source.shape(),
               ", which needs ", count, ". Pass one for each group, or none.");
    }
    const std::int64_t rounding = groups.use_psum_layout ? alignment.value : 1;
    HostLengths lengths{.fit_16 = !groups.use_psum_layout};
    for (std::size_t group = 0; group < groups.ks_cpu.size(); ++group) {
        const std::int64_t length = groups.ks_cpu[group];
        if (length < 0 || length > kMaxExtent) {
            refuse(call, "ks_cpu[", group, "] is ", length, ", but a length must be from 0 to ", kMaxExtent, ".");
        }
        if (groups.use_psum_layout && length % rounding != 0) {
            refuse(call, "ks_cpu[", group, "] is ", length, ", but with use_psum_layout it must be a multiple of ",
                   alignment.name, ", ", rounding, ". Round the lengths up, or pass none.");
        }
        const std::int64_t least_covered = padded ? length : std::max<std::int64_t>(length - rounding + 1, 0);
        const std::int64_t least_blocks = ceil_div(least_covered, block_size);
        const std::int64_t most_blocks = ceil_div(length, block_size);
        lengths.sum += length;
        lengths.blocks.least += least_blocks;
        lengths.blocks.most += most_blocks;
        lengths.words.least += ceil_div(least_blocks, kScalesPerWord);
        lengths.words.most += ceil_div(most_blocks, kScalesPerWord);
        lengths.fit_16 = lengths.fit_16 && length % 16 == 0;
    }
    return lengths;
}

}  // namespace gemmsmith::ops
