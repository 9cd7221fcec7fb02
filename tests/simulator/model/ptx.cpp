#include "ptx.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <map>
#include <unordered_map>

namespace simulator {
namespace {

bool is_digit(char letter) {
    return letter >= '0' && letter <= '9';
}

std::string_view without_number(std::string_view name) {
    return name.substr(0, name.find_last_not_of("0123456789") + 1);
}

// A token is a string, a punctuation mark, or a word, which may hold dots and `::`.
class Tokens {
public:
    explicit Tokens(std::string_view text) : rest_(text) { next(); }

    [[nodiscard]] std::string_view peek() const { return token_; }

    std::string_view next() {
        const std::string_view token = token_;
        skip_space();
        std::size_t length = 0;
        while (length < rest_.size()) {
            const auto letter = static_cast<unsigned char>(rest_[length]);
            if (rest_.substr(length, 2) == "::") {
                length += 2;
            } else if (std::isalnum(letter) != 0 || letter == '_' || letter == '$' || letter == '%' || letter == '.') {
                ++length;
            } else {
                break;
            }
        }
        token_ = rest_.substr(0, rest_.starts_with('"') ? rest_.find('"', 1) + 1 : std::max<std::size_t>(length, 1));
        rest_.remove_prefix(token_.size());
        if (token.data() != nullptr && token.empty()) {
            fault("the PTX ends too early");
        }
        return token;
    }

    [[nodiscard]] std::string_view peek_further() const { return Tokens(rest_).peek(); }

    bool take(std::string_view token) { return token_ == token && !next().empty(); }

    void expect(std::string_view token) {
        if (!take(token)) {
            fault("the PTX has '", token_, rest_.substr(0, 60), "' in place of '", token, "'");
        }
    }

    void skip_past(std::string_view token) {
        while (next() != token) {
        }
    }

    i64 integer() {
        const bool negative = take("-");
        const u64 value = std::strtoull(std::string(next()).c_str(), nullptr, 0);
        return static_cast<i64>(negative ? 0 - value : value);
    }

    int small_integer() { return static_cast<int>(integer()); }

private:
    void skip_space() {
        while (true) {
            rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
            if (!rest_.starts_with("//")) {
                return;
            }
            rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
        }
    }

    std::string_view rest_;
    std::string_view token_;
};

struct Declaration {
    std::string_view name;
    u32 alignment = 1;
    u32 element_bytes = 1;
    u32 bytes = 0;  // 0 for `name[]`

    // Places it after `end`, and moves that on.
    u32 append_to(u32& end) const {
        const u32 start = (end + alignment - 1) / alignment * alignment;
        end = start + bytes;
        return start;
    }
};

class Parser {
public:
    explicit Parser(std::string_view text) : tokens_(text) {
        constant(0);
        constant(~u64{0});
    }

    Kernel run() {
        while (!tokens_.peek().empty()) {
            statement();
        }
        if (kernel_.name.empty()) {
            fault("the PTX holds no kernel");
        }

        dynamic_shared_.append_to(kernel_.dynamic_shared_address);
        for (const std::size_t preset : dynamic_presets_) {
            kernel_.presets[preset].shared_address = kernel_.dynamic_shared_address;
        }
        return std::move(kernel_);
    }

private:
    struct Scope {
        std::unordered_map<std::string_view, Register> names;
        std::vector<std::string_view> numbered;                      // the prefixes of `%r<9>`
        std::vector<std::pair<std::string_view, Register>> unknown;  // names that were used before their label
    };

    // Without recursion, a function's results, arguments and return address can each have one fixed place.
    struct Function {
        std::vector<Parameter> results;  // both are in local memory
        std::vector<Parameter> arguments;
        Register start;
        Register return_address;
    };

    void statement() {
        if (tokens_.take("{")) {
            scopes_.emplace_back();
        } else if (tokens_.take("}")) {
            close_scope();
        } else if (tokens_.peek().starts_with('.')) {
            directive(tokens_.next());
        } else if (!tokens_.take(";")) {
            label_or_instruction();
        }
    }

    void directive(std::string_view word) {
        if (word == ".loc") {
            source_line();
        } else if (word == ".reg") {
            registers();
        } else if (word == ".shared" || word == ".local" || word == ".global" || word == ".const") {
            variable(word);
        } else if (word == ".entry") {
            entry();
        } else if (word == ".func") {
            function();
        } else if (word == ".param") {
            const Declaration found = declaration();
            declare_argument(found.name, {found.append_to(kernel_.local_bytes), found.bytes});
        } else if (word == ".target") {
            kernel_.capability = std::stoi(std::string(tokens_.next().substr(3)));
        } else if (word == ".file") {
            const std::size_t index = tokens_.integer();
            const std::string_view path = tokens_.next();
            kernel_.files.resize(std::max(kernel_.files.size(), index + 1));
            // NVRTC puts the working directory before each name.
            const std::size_t root = path.rfind("/kernels/");
            kernel_.files[index] =
                path.substr(0, path.size() - 1).substr((root == path.npos ? path.rfind('/') : root) + 1);
        } else if (word == ".maxntid" || word == ".reqntid") {
            for (kernel_.max_threads = tokens_.small_integer(); tokens_.take(",");) {
                kernel_.max_threads *= tokens_.small_integer();
            }
        } else if (word == ".minnctapersm") {
            kernel_.min_ctas_per_sm = tokens_.small_integer();
        } else if (word == ".maxnreg") {
            kernel_.max_registers = tokens_.small_integer();
        } else if (word == ".version" || word == ".address_size" || word == ".pragma" || word == ".reqnctapercluster") {
            tokens_.next();
        } else if (word == ".section") {
            tokens_.skip_past("}");
        } else if (word != ".visible" && word != ".extern" && word != ".weak" && word != ".explicitcluster") {
            fault("unknown directive ", word);
        }
    }

    // `inlined_at` repeats the place of an earlier .loc.
    void source_line() {
        const auto place = [&] { return std::array{tokens_.integer(), tokens_.integer(), tokens_.integer()}; };
        const auto own = place();
        int inlined_at = -1;
        if (tokens_.take(",")) {
            tokens_.skip_past("inlined_at");
            const auto found = latest_line_at_.find(place());
            inlined_at = found == latest_line_at_.end() ? -1 : found->second;
        }
        latest_line_at_[own] = static_cast<int>(kernel_.source_lines.size());
        kernel_.source_lines.push_back({static_cast<int>(own[0]), static_cast<int>(own[1]), inlined_at});
    }

    Declaration declaration() {
        Declaration found;
        bool is_pointer = false;  // then `.align` is about what it points to
        while (tokens_.peek().starts_with('.')) {
            const std::string_view word = tokens_.next();
            is_pointer |= word == ".ptr";
            if (word == ".align") {
                const u32 alignment = tokens_.integer();
                found.alignment = is_pointer ? 1 : alignment;
            } else if (is_digit(word[2])) {
                found.element_bytes = std::stoi(std::string(word.substr(2))) / 8;
            }
        }
        found.name = tokens_.next();
        found.alignment = std::max(found.alignment, found.element_bytes);
        found.bytes = found.element_bytes;
        if (tokens_.take("[")) {
            found.bytes *= tokens_.peek() == "]" ? 0 : tokens_.integer();
            tokens_.expect("]");
        }
        return found;
    }

    void registers() {
        const bool are_predicates = tokens_.next() == ".pred";
        do {
            const std::string_view name = tokens_.next();
            is_predicate_[name] = are_predicates;
            if (tokens_.take("<")) {
                tokens_.skip_past(">");
                scopes_.back().numbered.push_back(name);
            } else {
                scopes_.back().names[name] = kernel_.registers++;
            }
        } while (tokens_.take(","));
    }

    void variable(std::string_view space) {
        const Declaration found = declaration();
        Register& address = scopes_.back().names[found.name];
        if (space == ".local") {
            address = constant(found.append_to(kernel_.local_bytes));
        } else if (space == ".shared") {
            address = kernel_.registers++;
            if (found.bytes == 0) {
                dynamic_shared_.alignment = std::max(dynamic_shared_.alignment, found.alignment);
                dynamic_presets_.push_back(kernel_.presets.size());
            }
            kernel_.presets.push_back({address, "", found.append_to(kernel_.dynamic_shared_address)});
        } else {
            std::vector<u8>& bytes = kernel_.variables.emplace_back(found.bytes);
            address = constant(reinterpret_cast<u64>(bytes.data()));
            if (tokens_.take("=")) {
                tokens_.take("{");
                u32 offset = 0;
                do {
                    const u64 value = initial_value(found.element_bytes == 8);
                    std::memcpy(&bytes.at(offset), &value, found.element_bytes);
                    offset += found.element_bytes;
                } while (tokens_.take(","));
                tokens_.skip_past(";");
            }
        }
    }

    u64 initial_value(bool is_double) {
        const bool is_wrapped = tokens_.take("generic") && tokens_.take("(");
        const Register name = value(is_double);
        if (is_wrapped) {
            tokens_.expect(")");
        }
        return kernel_.constants.at(~name)[0] + (tokens_.take("+") ? tokens_.integer() : 0);
    }

    void entry() {
        if (!kernel_.name.empty()) {
            fault("the PTX holds a second kernel after ", kernel_.name);
        }
        kernel_.name = tokens_.next();
        kernel_.start = static_cast<int>(kernel_.code.size());
        return_address_.reset();
        tokens_.expect("(");
        while (!tokens_.take(")")) {
            const Declaration found = declaration();
            kernel_.parameters.push_back({found.append_to(kernel_.parameter_bytes), found.bytes});
            scopes_.back().names[found.name] = constant(kernel_.parameters.back().offset);
            tokens_.take(",");
        }
    }

    void declare_argument(std::string_view name, const Parameter& place) {
        arguments_[name] = place;
        scopes_.back().names[name] = constant(place.offset);
    }

    // Reads `(a, b)`, if it is there.
    void each_in_parentheses(const std::function<void()>& read_one) {
        for (const bool is_there = tokens_.take("("); is_there && !tokens_.take(")"); tokens_.take(",")) {
            read_one();
        }
    }

    // A definition, or the declaration before one.
    void function() {
        std::vector<Declaration> results;
        std::vector<Declaration> arguments;
        each_in_parentheses([&] { results.push_back(declaration()); });
        const std::string_view name = tokens_.next();
        each_in_parentheses([&] { arguments.push_back(declaration()); });
        if (!functions_.contains(name)) {
            functions_[name] = {.start = placeholder(), .return_address = kernel_.registers++};
        }
        Function& found = functions_[name];
        const auto declare = [&](const std::vector<Declaration>& declared, std::vector<Parameter>& places) {
            for (std::size_t i = 0; i < declared.size(); ++i) {
                if (i == places.size()) {
                    places.push_back({declared[i].append_to(kernel_.local_bytes), declared[i].bytes});
                }
                declare_argument(declared[i].name, places[i]);
            }
        };
        declare(results, found.results);
        declare(arguments, found.arguments);
        kernel_.constants[~found.start].fill(kernel_.code.size());
        return_address_ = found.return_address;
        if (tokens_.peek() != "{") {
            emit(join("call ", name), {});  // unknown, for a function such as vprintf that is never defined
        }
    }

    // It becomes copies and branches.
    void call() {
        std::vector<Parameter> results;
        std::vector<Parameter> arguments;
        each_in_parentheses([&] { results.push_back(arguments_.at(tokens_.next())); });
        tokens_.take(",");
        const Function& callee = functions_.at(tokens_.next());
        tokens_.take(",");
        each_in_parentheses([&] { arguments.push_back(arguments_.at(tokens_.next())); });
        const Register byte = kernel_.registers++;
        const auto copy = [&](const std::vector<Parameter>& from, const std::vector<Parameter>& to) {
            for (std::size_t i = 0; i < from.size(); ++i) {
                for (u32 offset = 0; offset < from[i].bytes; ++offset) {
                    emit("ld.local.b8", {byte, constant(from[i].offset + offset)});
                    emit("st.local.b8", {constant(to.at(i).offset + offset), byte});
                }
            }
        };
        copy(arguments, callee.arguments);
        emit("mov.b32", {callee.return_address, constant(kernel_.code.size() + 2)});
        emit("bra", {callee.start});
        copy(callee.results, results);
    }

    void emit(const std::string& opcode, std::initializer_list<Register> operands) {
        kernel_.code.push_back({.text = opcode, .opcode = opcode});
        for (const Register name : operands) {
            kernel_.code.back().operands.push_back({name, {name}});
        }
    }

    void close_scope() {
        const Scope scope = std::move(scopes_.back());
        scopes_.pop_back();
        if (scopes_.size() == 1) {
            emit("exit", {});
        }
        for (const auto& [name, label] : scope.unknown) {
            if (const auto found = scope.names.find(name); found != scope.names.end() && found->second < 0) {
                kernel_.constants[~label] = kernel_.constants[~found->second];
            } else if (scopes_.size() > 1) {
                scopes_.back().unknown.emplace_back(name, label);
            } else {
                fault("the PTX does not declare ", name);
            }
        }
    }

    void label_or_instruction() {
        const auto start = tokens_.peek().begin();
        Instruction instruction{.source_line = static_cast<int>(kernel_.source_lines.size()) - 1};
        if (tokens_.take("@")) {
            instruction.guard = operand(false);
        }
        const std::string_view word = tokens_.next();
        if (tokens_.take(":")) {
            if (tokens_.take(".branchtargets")) {
                do {
                    branch_tables_[word].push_back(named(tokens_.next()));
                } while (tokens_.take(","));
            } else {
                scopes_.back().names[word] = constant(kernel_.code.size());
            }
            return;
        }
        if (word.starts_with("call") && !instruction.guard) {
            call();
            return;
        }
        instruction.opcode = word;
        if (word == "ret" && return_address_) {
            instruction.opcode = "bra";
            instruction.operands.push_back({*return_address_});
        }
        kernel_.has_wgmma |= word.starts_with("wgmma");
        while (tokens_.peek() != ";") {
            if (tokens_.peek() == "[" && arguments_.contains(tokens_.peek_further())) {
                instruction.opcode.replace(instruction.opcode.find("param"), std::strlen("param"), "local");
            }
            instruction.operands.push_back(operand(word.ends_with("f64")));
            tokens_.take(",");
        }
        instruction.text.assign(start, tokens_.next().begin());
        kernel_.code.push_back(std::move(instruction));
    }

    Operand operand(bool is_double) {
        Operand found{.is_address = tokens_.take("["), .negated = tokens_.take("!")};
        if (tokens_.peek() == "{") {
            found.items = list(is_double);
            found.value = found.items[0];
            return found;
        }
        if (const auto table = branch_tables_.find(tokens_.peek()); table != branch_tables_.end()) {
            tokens_.next();
            return {.items = table->second};
        }
        found.is_predicate = is_predicate_[tokens_.peek()] || is_predicate_[without_number(tokens_.peek())];
        found.value = value(is_double);
        found.offset = tokens_.take("+") ? tokens_.integer() : 0;
        if (found.is_address) {
            found.items = tokens_.take(",") ? list(false) : std::vector<Register>();
            tokens_.expect("]");
        } else {
            found.items = {found.value};
            if (tokens_.take("|")) {
                found.items.push_back(value(false));
            }
        }
        return found;
    }

    std::vector<Register> list(bool is_double) {
        std::vector<Register> items;
        tokens_.expect("{");
        do {
            items.push_back(value(is_double));
        } while (tokens_.take(","));
        tokens_.expect("}");
        return items;
    }

    Register value(bool is_double) {
        const bool is_number = tokens_.peek() == "-" || (!tokens_.peek().empty() && is_digit(tokens_.peek()[0]));
        return is_number ? constant(number(is_double)) : named(tokens_.next());
    }

    u64 number(bool is_double) {
        const bool negative = tokens_.take("-");
        const std::string word(tokens_.next());
        if (word.size() > 2 && std::strchr("fFdD", word[1]) != nullptr) {
            return std::stoull(word.substr(2), nullptr, 16);
        }
        if (word.find('.') != std::string::npos) {
            const double real = negative ? -std::stod(word) : std::stod(word);
            return is_double ? std::bit_cast<u64>(real) : std::bit_cast<u32>(static_cast<float>(real));
        }
        if (!is_digit(word[0])) {
            fault("the PTX has '", word, "' in place of a number");
        }
        const u64 magnitude = std::stoull(word, nullptr, 0);
        return negative ? 0 - magnitude : magnitude;
    }

    Register named(std::string_view name) {
        if (name == "_") {
            return kSink;
        }
        if (name == "WARP_SZ") {
            return constant(kLanes);
        }
        const std::string_view prefix = without_number(name);
        for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
            if (const auto found = scope->names.find(name); found != scope->names.end()) {
                return found->second;
            }
            if (std::ranges::find(scope->numbered, prefix) != scope->numbered.end()) {
                return scope->names[name] = kernel_.registers++;
            }
        }
        if (name.starts_with("%clock") || name == "%globaltimer" || name == "%globaltimer_lo") {
            kernel_.timer = kernel_.timer ? *kernel_.timer : kernel_.registers++;
            return *kernel_.timer;
        }
        if (name.starts_with('%')) {
            kernel_.presets.push_back({kernel_.registers, std::string(name)});
            return scopes_.front().names[name] = kernel_.registers++;
        }
        return scopes_.back().unknown.emplace_back(name, placeholder()).second;
    }

    // A constant that gets its value later.
    Register placeholder() {
        kernel_.constants.emplace_back();
        return ~static_cast<int>(kernel_.constants.size() - 1);
    }

    Register constant(u64 value) {
        const auto [found, is_new] = constants_.try_emplace(value, ~static_cast<int>(kernel_.constants.size()));
        if (is_new) {
            kernel_.constants.emplace_back().fill(value);
        }
        return found->second;
    }

    Tokens tokens_;
    Kernel kernel_;
    std::vector<Scope> scopes_{1};
    std::unordered_map<u64, Register> constants_;
    std::unordered_map<std::string_view, bool> is_predicate_;  // by the latest declaration of a name or a prefix
    std::map<std::string_view, std::vector<Register>> branch_tables_;
    std::map<std::array<i64, 3>, int> latest_line_at_;
    std::map<std::string_view, Function> functions_;
    std::map<std::string_view, Parameter> arguments_;  // the `.param` of functions and of calls
    std::optional<Register> return_address_;           // of the function that is being read
    Declaration dynamic_shared_;
    std::vector<std::size_t> dynamic_presets_;
};

}  // namespace

int Kernel::entry_registers() const {
    const int share = 65536 / ((max_threads + 127) / 128 * 128 * std::max(min_ctas_per_sm, 1)) / 8 * 8;
    return max_registers > 0 ? max_registers : std::min(share, 256);
}

std::vector<std::string> Kernel::places_of(int pc) const {
    std::vector<std::string> places;
    for (int index = code[pc].source_line; index >= 0; index = source_lines[index].inlined_at) {
        places.push_back(join(files.at(source_lines[index].file), ":", source_lines[index].line));
    }
    return places;
}

std::string Kernel::describe(int pc) const {
    constexpr std::size_t kLongest = 140;
    std::string text = code[pc].text.substr(0, kLongest) + (code[pc].text.size() > kLongest ? "..." : "");
    std::erase_if(text, [](char letter) { return letter == '\t' || letter == '\n'; });
    for (const std::string& place : places_of(pc)) {
        text += "\n        at " + place;
    }
    return text;
}

Kernel parse(std::string_view text) {
    return Parser(text).run();
}

}  // namespace simulator
