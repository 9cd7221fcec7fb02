#include "ops/einsum/expression.h"

#include <algorithm>
#include <ostream>
#include <string>

#include "ops/args/argument.h"

namespace gemmsmith::ops {
namespace {

bool is_letter(char character) {
    return (character >= 'a' && character <= 'z') || (character >= 'A' && character <= 'Z');
}

bool is_space(char character) {
    return character == ' ' || (character >= '\t' && character <= '\r');
}

class Parser {
public:
    Parser(const char* call, std::string_view text) : call_(call), text_(text) {}

    [[nodiscard]] Expression parse() const {
        const std::size_t arrow = text_.find("->");
        const std::string_view operands = text_.substr(0, arrow);
        const std::size_t comma = operands.find(',');
        if (comma == std::string_view::npos || comma != operands.rfind(',')) {
            refuse_text("it must have two operands. Write it like 'mk,nk->mn'.");
        }
        Expression expression{.a = term("a", operands.substr(0, comma)), .b = term("b", operands.substr(comma + 1))};
        expression.d =
            arrow == std::string_view::npos ? implied_output(expression) : term("d", text_.substr(arrow + 2));
        require_shared(expression.a, "a", expression.b, expression.d);
        require_shared(expression.b, "b", expression.a, expression.d);
        for (const char letter : expression.d.text()) {
            if (!expression.a.has(letter) && !expression.b.has(letter)) {
                refuse_text("d's index ", letter, " is in neither operand. Take it out of the output.");
            }
        }
        return expression;
    }

private:
    template <typename... Parts>
    [[noreturn]] void refuse_text(const Parts&... reason) const {
        refuse(call_, "expr is '", printable(text_), "', but ", reason...);
    }

    void append(Term& term, const char* name, char letter) const {
        if (term.has(letter)) {
            refuse_text(name, " may not repeat the index ", letter, ". Take the diagonal in a step of its own.");
        }
        if (term.rank == Tensor::kMaxRank) {
            refuse_text(name, " may have at most ", Tensor::kMaxRank, " indices. Flatten some of them into one.");
        }
        term.letters[term.rank++] = letter;
    }

    [[nodiscard]] Term term(const char* name, std::string_view characters) const {
        Term result;
        for (const char character : characters) {
            if (is_letter(character)) {
                append(result, name, character);
            } else if (!is_space(character)) {
                refuse_text(name, "'s indices include '", printable({&character, 1}),
                            "'. Name each dimension with one letter, from a to z or A to Z.");
            }
        }
        return result;
    }

    [[nodiscard]] Term implied_output(const Expression& expression) const {
        Term output;
        for (char letter = 'A'; letter <= 'z'; ++letter) {
            if (expression.a.has(letter) != expression.b.has(letter)) {
                append(output, "d", letter);
            }
        }
        return output;
    }

    void require_shared(const Term& operand, const char* name, const Term& other, const Term& output) const {
        for (const char letter : operand.text()) {
            if (!other.has(letter) && !output.has(letter)) {
                refuse_text("the index ", letter, " is only in ", name, ". Sum ", name, " over it first.");
            }
        }
    }

    const char* call_;
    std::string_view text_;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Expression& expression) {
    return out << '\'' << expression.a.text() << ',' << expression.b.text() << "->" << expression.d.text() << '\'';
}

Expression parse_expression(const char* call, std::string_view text) {
    return Parser(call, text).parse();
}

}  // namespace gemmsmith::ops
