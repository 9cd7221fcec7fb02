#include "decoder.h"

#include <algorithm>
#include <charconv>

namespace simulator {

Decoder::Decoder(Instruction& instruction) : instruction_(instruction) {
    std::string_view rest = instruction.opcode;
    name_ = rest.substr(0, rest.find('.'));
    for (rest.remove_prefix(name_.size()); !rest.empty(); rest.remove_prefix(words_.back().size())) {
        rest.remove_prefix(1);
        words_.push_back(rest.substr(0, rest.find('.')));
    }
}

bool Decoder::take(std::string_view word) {
    const auto found = std::ranges::find(words_, word);
    if (found == words_.end()) {
        return false;
    }
    words_.erase(found);
    return true;
}

int Decoder::take_one_of(std::initializer_list<std::string_view> words) {
    const auto* found = std::ranges::find_if(words, [&](std::string_view word) { return take(word); });
    return found == words.end() ? -1 : static_cast<int>(found - words.begin());
}

std::optional<std::string_view> Decoder::take_after(std::string_view prefix) {
    for (const std::string_view word : words_) {
        if (word.starts_with(prefix)) {
            take(word);
            return word.substr(prefix.size());
        }
    }
    return std::nullopt;
}

int Decoder::take_number_after(std::string_view prefix, int otherwise) {
    if (const auto text = take_after(prefix)) {
        require_known(std::from_chars(text->begin(), text->end(), otherwise).ptr == text->end());
    }
    return otherwise;
}

bool Decoder::has_float_type() const {
    return !words_.empty() && type_named(words_.back()).value_or(Type{}).kind == Type::kFloat;
}

Type Decoder::take_type() {
    for (const std::string_view word : words_) {
        if (const std::optional<Type> type = type_named(word)) {
            take(word);
            return *type;
        }
    }
    fault("unknown instruction");
}

Space Decoder::take_space() {
    constexpr std::array kSpaces = {Space::kGeneric, Space::kGlobal,  Space::kGlobal, Space::kShared,
                                    Space::kShared,  Space::kCluster, Space::kLocal,  Space::kParameter};
    return kSpaces.at(1 +
                      take_one_of({"global", "const", "shared", "shared::cta", "shared::cluster", "local", "param"}));
}

int Decoder::take_vector() {
    return 1 << (1 + take_one_of({"v2", "v4", "v8"}));
}

Ordering Decoder::take_ordering() {
    take("weak");
    const int kind = take_one_of({"relaxed", "volatile", "acquire", "acq_rel", "sc", "release"});
    return {.is_strong = kind >= 0,
            .acquires = kind >= 2 && kind <= 4,
            .releases = kind >= 3,
            .spans_gpu = take_one_of({"gpu", "gl", "sys", "cta", "cluster"}) < 3};
}

std::optional<Rounding> Decoder::take_rounding() {
    const int index = take_one_of({"rn", "rz", "rm", "rp", "rna"});
    return index < 0 ? std::nullopt : std::optional(static_cast<Rounding>(index));
}

std::optional<Reduction> Decoder::take_reduction() {
    const int index = take_one_of({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch"});
    take("noftz");
    return index < 0 ? std::nullopt : std::optional(static_cast<Reduction>(index));
}

int Decoder::take_cache_hints() {
    const bool has_policy = take("L2::cache_hint");
    while (take_after("L1::") || take_after("L2::")) {
    }
    take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
    return has_policy ? 1 : 0;
}

const Operand& Decoder::operator[](int index) const {
    require_known(index < size());
    return instruction_.operands[index];
}

void decode(Instruction& instruction) {
    Decoder decoder(instruction);
    for (const auto family : {decode_move, decode_float, decode_integer, decode_control, decode_access, decode_barrier,
                              decode_bulk_copy, decode_small_copy, decode_mma, decode_wgmma, decode_tcgen05}) {
        if (Action action = family(decoder)) {
            require_known(decoder.is_done());
            instruction.action = std::move(action);
            return;
        }
    }
    fault("unknown instruction");
}

}  // namespace simulator
