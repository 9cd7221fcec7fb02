// The metadata of sparse logits, in which each query scores only the blocks of keys that its row of indices names.
//
// The logits calls get no windows, tables or indices, so the metadata has resolved them. It is a row of int32 words for
// each query: a header, and then an *entry* for each block. For flat keys an entry is the block's first key. For pages
// it is the block's number in the whole cache. The words may be anything by the time they are read, so reads clamp.
#pragma once

#include "kernels/common/indexer/windows.h"

namespace gemmsmith {

// Places in a row. The sizes are there only for GEMMSMITH_CHECK, which compares them with those of the logits call.
constexpr int kLiveColumnsWord = 0;  // how many of the query's logits, from column 0, are computed
constexpr int kBlockSizeWord = 1;
constexpr int kPageSizeWord = 2;  // 0 for flat keys
constexpr int kFirstEntryWord = 3;

// Flat keys: key `offset` of an entry's block.
constexpr int key_of_entry(int entry, int offset, int keys) {
    return clamp_to(i64{entry} + offset, keys - 1);
}

struct PageSlot {
    int page;  // not yet clamped
    int slot;
};

// Pages: where key `offset` of an entry's block is.
constexpr PageSlot slot_of_entry(int entry, int offset, int block_size, int page_size) {
    const auto block = static_cast<u32>(larger(entry, 0));
    const auto page_blocks = static_cast<u32>(page_size / block_size);
    return {static_cast<int>(block / page_blocks), static_cast<int>(block % page_blocks) * block_size + offset};
}

// The step that writes the metadata. Strides count elements, and `load` is as in window_of.
struct SparseResolution {
    static constexpr int kThreads = 256;

    Windows windows;
    const int* indices = nullptr;  // [queries, blocks]
    i64 index_query_stride = 0;
    i64 index_block_stride = 0;
    const int* table = nullptr;  // [queries, pages of a request]
    i64 table_query_stride = 0;
    i64 table_entry_stride = 0;
    int* metadata = nullptr;  // contiguous, with fewer than 2^31 bytes
    int blocks = 0;
    int block_size = 8;
    int page_size = 0;       // a multiple of block_size, or 0 for flat keys
    bool unaligned = false;  // a query's blocks are shifted, so that one starts where its window does

    [[nodiscard]] constexpr int queries() const { return windows.requests * windows.tokens; }
    [[nodiscard]] constexpr int row_words() const { return kFirstEntryWord + blocks; }
    [[nodiscard]] constexpr int words() const { return queries() * row_words(); }

    [[nodiscard]] constexpr Span window(int query, const auto& load) const {
        return window_of(windows, query / windows.tokens, query % windows.tokens, load);
    }
    [[nodiscard]] constexpr int live_entries(Span window) const {
        return smaller(blocks, ceil_div(window.length, block_size));
    }
    [[nodiscard]] constexpr int shift(Span window) const { return unaligned ? window.first % block_size : 0; }
    // The indices of the first and the last block that have a key of the window, which is not empty.
    [[nodiscard]] constexpr int least_index(Span window) const { return window.first / block_size; }
    [[nodiscard]] constexpr int most_index(Span window) const {
        return (window.first + window.length - 1 - shift(window)) / block_size;
    }
    [[nodiscard]] constexpr const int& index_at(int query, int entry) const {
        return indices[query * index_query_stride + entry * index_block_stride];
    }
    [[nodiscard]] constexpr const int& page_at(int query, int key) const {
        return table[query * table_query_stride + key / page_size * table_entry_stride];
    }

    // Word `index` of the metadata. An entry that is not live is 0.
    [[nodiscard]] constexpr int word(int index, const auto& load) const {
        const int query = index / row_words();
        const int place = index % row_words();
        if (place == kBlockSizeWord || place == kPageSizeWord) {
            return place == kBlockSizeWord ? block_size : page_size;
        }
        const Span keys = window(query, load);
        const int live = live_entries(keys);
        const int entry = place == kLiveColumnsWord ? live - 1 : place - kFirstEntryWord;
        if (entry < 0 || entry >= live) {
            return 0;
        }
        const int block = smaller(larger(load(index_at(query, entry)), least_index(keys)), most_index(keys));
        const int first_key = block * block_size + shift(keys);
        if (place == kLiveColumnsWord) {
            return entry * block_size + smaller(block_size, keys.first + keys.length - first_key);
        }
        if (page_size == 0) {
            return first_key;
        }
        // Only the logits call knows how many pages there are. Here a page is just kept from overflowing the entry.
        const int page_blocks = page_size / block_size;
        return clamp_page(load(page_at(query, first_key)), 0x7fffffff / page_blocks) * page_blocks +
               block % page_blocks;
    }
};

}  // namespace gemmsmith
