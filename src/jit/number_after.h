#pragma once

#include <charconv>
#include <string_view>

namespace gemmsmith::jit {

// The integer that follows the first `label` in the text, or 0 if there is none.
inline int number_after(std::string_view label, std::string_view text) {
    int number = 0;
    if (const std::size_t found = text.find(label); found != std::string_view::npos) {
        std::from_chars(text.data() + found + label.size(), text.data() + text.size(), number);
    }
    return number;
}

}  // namespace gemmsmith::jit
