// Gives an instruction its action. Each family takes the modifiers that it understands, and an instruction with any
// left over is unknown.
#pragma once

#include <initializer_list>

#include "../machine.h"
#include "../numbers.h"

namespace simulator {

void decode(Instruction& instruction);

// For the forms of an instruction that are not modelled.
inline void require_known(bool condition) {
    if (!condition) {
        fault("unknown instruction");
    }
}

// The modifiers that say how an access or a fence orders memory.
struct Ordering {
    bool is_strong = false;
    bool acquires = false;
    bool releases = false;
    bool spans_gpu = true;  // its scope is more than a cluster
};

class Decoder {
public:
    explicit Decoder(Instruction& instruction);

    [[nodiscard]] std::string_view name() const { return name_; }
    [[nodiscard]] bool is_done() const { return words_.empty(); }
    bool take(std::string_view word);
    // The index of the word that is there, or -1.
    int take_one_of(std::initializer_list<std::string_view> words);
    // What follows the prefix in the first word that has it.
    std::optional<std::string_view> take_after(std::string_view prefix);
    int take_number_after(std::string_view prefix, int otherwise);
    [[nodiscard]] bool has_float_type() const;
    Type take_type();
    Space take_space();
    int take_vector();
    Ordering take_ordering();
    std::optional<Rounding> take_rounding();
    std::optional<Reduction> take_reduction();
    // Returns how many operands they add.
    int take_cache_hints();

    [[nodiscard]] int size() const { return static_cast<int>(instruction_.operands.size()); }
    const Operand& operator[](int index) const;
    [[nodiscard]] Register value_or(int index, Register otherwise) const {
        return index < size() ? (*this)[index].value : otherwise;
    }

    // Makes the lanes of a mask wait for each other before the instruction.
    void synchronize(Register members = kAllOnes) { instruction_.members = members; }

    // Takes `.sync.aligned`, which every lane of the warp must run.
    void take_aligned() {
        require_known(take("sync") && take("aligned"));
        synchronize();
        instruction_.needs_whole_warp = true;
    }

    // An action that sets the first operand to a function of the next four, which are 0 if there are fewer.
    template <typename Function>
    [[nodiscard]] Action each_lane(Function function) const {
        const std::array sources = {value_or(1, kZero), value_or(2, kZero), value_or(3, kZero), value_or(4, kZero)};
        return [function, sources, target = (*this)[0].value](Warp& warp) {
            const Lanes &a = warp[sources[0]], &b = warp[sources[1]], &c = warp[sources[2]], &d = warp[sources[3]];
            Lanes result;
            for (int lane = 0; lane < kLanes; ++lane) {
                if constexpr (std::is_invocable_v<Function, u64>) {
                    result[lane] = function(a[lane]);
                } else if constexpr (std::is_invocable_v<Function, u64, u64>) {
                    result[lane] = function(a[lane], b[lane]);
                } else if constexpr (std::is_invocable_v<Function, u64, u64, u64>) {
                    result[lane] = function(a[lane], b[lane], c[lane]);
                } else {
                    result[lane] = function(a[lane], b[lane], c[lane], d[lane]);
                }
            }
            warp.write(target, result);
        };
    }

private:
    Instruction& instruction_;
    std::string_view name_;
    std::vector<std::string_view> words_;
};

inline void do_nothing(Warp& /*warp*/) {}

// Each gives no action for another family's instruction, and then takes no modifier.
Action decode_move(Decoder& decoder);
Action decode_float(Decoder& decoder);
Action decode_integer(Decoder& decoder);
Action decode_control(Decoder& decoder);
Action decode_access(Decoder& decoder);
Action decode_barrier(Decoder& decoder);
Action decode_small_copy(Decoder& decoder);
Action decode_bulk_copy(Decoder& decoder);
Action decode_mma(Decoder& decoder);
Action decode_wgmma(Decoder& decoder);
Action decode_tcgen05(Decoder& decoder);

}  // namespace simulator
