// A cache of results that are slow to compute, with a bounded number of entries. It is not thread-safe.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <unordered_map>
#include <utility>

namespace gemmsmith {

template <typename Key, typename Value, typename Hash, std::size_t kCapacity>
class Memo {
public:
    // The pointer is valid until the next `keep`.
    Value* find(const Key& key) {
        const auto found = values_.find(key);
        return found == values_.end() ? nullptr : &found->second;
    }

    // When it is full, it first forgets everything.
    template <typename Source>
    Value& keep(const Key& key, Source&& value) {
        if (values_.size() == kCapacity) {
            values_.clear();
        }
        return values_.try_emplace(key, std::forward<Source>(value)).first->second;
    }

private:
    // Without a pool, entries scattered among the program's short-lived allocations could each keep a page resident.
    std::pmr::unsynchronized_pool_resource pool_;
    std::pmr::unordered_map<Key, Value, Hash> values_{&pool_};
};

}  // namespace gemmsmith
