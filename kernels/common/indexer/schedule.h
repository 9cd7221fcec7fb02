// The indexer's persistent schedule, which balances its work like stream-K.
//
// An *item* is as many queries of one request as a CTA holds at once, with the tiles of keys that their windows cover.
// The items form one list. Each CTA takes a range of equal cost, which may begin and end inside an item, and a
// *segment* is the part of one item that lies in that range. The host's tests walk the same code.
#pragma once

#include "kernels/common/indexer/windows.h"

// Unrolled, the loops below would double a kernel's size and overflow the loaders' registers.
#ifdef __CUDACC__
#define GEMMSMITH_ROLLED _Pragma("unroll 1")
#else
#define GEMMSMITH_ROLLED
#endif

namespace gemmsmith {

constexpr int kTileKeys = 64;

struct Item {
    int request = 0;
    int first_token = 0;
    int first_key = 0;
    int end_key = 0;
    int tiles = 0;

    // Fetching its queries, or just passing over it, counts as one more tile.
    [[nodiscard]] constexpr int cost() const { return tiles + 1; }
};

struct ListPosition {
    int item;
    int tile;
};

// Items are computed on demand from the windows, which `Load` reads as in window_of.
template <typename Load>
class ItemList {
public:
    constexpr ItemList(const Windows& windows, int cta_queries)
        : windows_(windows), cta_queries_(cta_queries), request_items_(ceil_div(windows.tokens, cta_queries)) {}

    [[nodiscard]] constexpr int size() const { return windows_.requests * request_items_; }

    [[nodiscard]] constexpr Item operator[](int index) const {
        constexpr int kSectorKeys = 16;  // tiles start at a multiple of this, so that stores fill whole sectors
        Item item;
        item.request = request_items_ == 1 ? index : index / request_items_;
        item.first_token = (index - item.request * request_items_) * cta_queries_;
        int first = windows_.keys;
        GEMMSMITH_ROLLED
        for (int i = 0; i < cta_queries_; ++i) {
            const Span window =
                window_of(windows_, item.request, smaller(item.first_token + i, windows_.tokens - 1), Load{});
            first = window.length > 0 ? smaller(first, window.first) : first;
            item.end_key = window.length > 0 ? larger(item.end_key, window.first + window.length) : item.end_key;
        }
        item.first_key = first / kSectorKeys * kSectorKeys;
        item.tiles = item.end_key == 0 ? 0 : ceil_div(item.end_key - item.first_key, kTileKeys);
        return item;
    }

    [[nodiscard]] constexpr i64 cost_of(int first, int end) const {
        i64 cost = 0;
        GEMMSMITH_ROLLED
        for (int index = first; index < end; ++index) {
            cost += (*this)[index].cost();
        }
        return cost;
    }

    // The position that is `cost` past the start of item `first`. It lies before item `end`.
    [[nodiscard]] constexpr ListPosition position_after(int first, int end, i64 cost) const {
        GEMMSMITH_ROLLED
        for (; first + 1 < end; ++first) {
            const int whole = (*this)[first].cost();
            if (cost < whole) {
                break;
            }
            cost -= whole;
        }
        return {first, larger(0, static_cast<int>(cost) - 1)};
    }

    [[nodiscard]] constexpr ListPosition end() const { return {size(), 0}; }

    // Calls visit(segment) for each item that has tiles from `begin` to `end`, cut down to those.
    template <typename Visit>
    constexpr void for_each_segment(const ListPosition& begin, const ListPosition& end, const Visit& visit) const {
        GEMMSMITH_ROLLED
        for (int index = begin.item; index < end.item + (end.tile > 0 ? 1 : 0); ++index) {
            Item segment = (*this)[index];
            const int skipped = index == begin.item ? begin.tile : 0;
            segment.first_key += skipped * kTileKeys;
            segment.tiles = (index == end.item ? end.tile : segment.tiles) - skipped;
            if (segment.tiles > 0) {
                visit(segment);
            }
        }
    }

private:
    const Windows& windows_;
    int cta_queries_;
    int request_items_;
};

}  // namespace gemmsmith
