// The text forms of a struct that lists its fields with GEMMSMITH_FIELDS: "name=integer ..." for the tools that list
// and force plans, and a designated initialiser for generated kernel source.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "kernels/common/fields.h"

namespace gemmsmith::launch {

template <typename Struct>
concept HasFields = requires {
    Struct::kFieldNames;
};

// Calls `visit(name, field)` for each listed field.
template <HasFields Struct, typename Visit>
void for_each_field(Struct& object, Visit&& visit) {
    std::istringstream names(Struct::kFieldNames);
    const auto next_name = [&] {
        std::string name;
        std::getline(names >> std::ws, name, ',');
        return name;
    };
    object.apply_to_fields([&](auto&... fields) { (visit(next_name(), fields), ...); });
}

// Parses "name=integer ...". The fields of a nested struct are named like "a.block_k".
class FieldReader {
public:
    explicit FieldReader(std::string_view fields) {
        std::istringstream text{std::string(fields)};
        std::string name;
        while (std::getline(text >> std::ws, name, '=')) {
            if (!(text >> values_[name])) {
                fail(ErrorKind::kInvalidArgument, "forced plan: field '", name, "' has no value. Write name=integer.");
            }
        }
    }

    // A field that the text does not name keeps its value.
    template <typename Field>
    void operator()(const std::string& name, Field& field) {
        if constexpr (HasFields<Field>) {
            for_each_field(field, [&](const std::string& inner, auto& part) { (*this)(name + '.' + inner, part); });
        } else if (const auto entry = values_.extract(name)) {
            field = static_cast<Field>(entry.mapped());
        }
    }

    void require_all_read() const {
        if (!values_.empty()) {
            fail(ErrorKind::kInvalidArgument, "forced plan: there is no field '", values_.begin()->first,
                 "'. Remove it.");
        }
    }

private:
    std::map<std::string, std::int64_t> values_;
};

// Writes what FieldReader parses.
template <typename Field>
void append_field(std::string& text, const std::string& name, Field field) {
    if constexpr (HasFields<Field>) {
        for_each_field(field,
                       [&](const std::string& inner, auto part) { append_field(text, name + '.' + inner, part); });
    } else {
        text += concat(text.empty() ? "" : " ", name, "=", static_cast<std::int64_t>(field));
    }
}

std::string fields_text(HasFields auto... objects) {
    std::string text;
    (for_each_field(objects, [&](const std::string& name, auto field) { append_field(text, name, field); }), ...);
    return text;
}

// Throws Error if the text names a field that none of the objects has.
void read_fields(std::string_view text, HasFields auto&... objects) {
    FieldReader reader(text);
    (for_each_field(objects, reader), ...);
    reader.require_all_read();
}

namespace detail {

// GCC and Clang end these with "= gemmsmith::GemmConfig]" and "= gemmsmith::DType::kBF16]".
template <typename Type>
constexpr const char* signature() {
    return __PRETTY_FUNCTION__;
}

template <auto kEnumerator>
constexpr const char* signature() {
    return __PRETTY_FUNCTION__;
}

inline std::string template_argument(std::string_view signature) {
    constexpr std::string_view kNamespace = "gemmsmith::";
    signature.remove_suffix(1);
    signature.remove_prefix(signature.rfind("= ") + 2);
    return std::string(signature.substr(signature.starts_with(kNamespace) ? kNamespace.size() : 0));
}

template <typename Enum, std::size_t... kValues>
std::string enumerator_name(Enum value, std::index_sequence<kValues...> /*values*/) {
    constexpr std::array kSignatures = {signature<static_cast<Enum>(kValues)>()...};
    return template_argument(kSignatures.at(static_cast<std::size_t>(value)));
}

}  // namespace detail

// The value as C++ source: "true", "DType::kBF16" or "{.m = 128, .n = 256}".
template <typename Value>
std::string initializer_of(Value value, const char* separator = ", ") {
    if constexpr (HasFields<Value>) {
        value.apply_to_fields([](auto... fields) {
            static_assert(
                !requires {
                    Value{fields..., {}};
                },
                "a config's GEMMSMITH_FIELDS must list every field");
        });
        std::string text;
        for_each_field(value, [&](const std::string& name, auto field) {
            text += concat(text.empty() ? "" : separator, '.', name, " = ", initializer_of(field));
        });
        return '{' + text + '}';
    } else if constexpr (std::is_enum_v<Value>) {
        constexpr std::size_t kMaxEnumerators = 16;
        return detail::enumerator_name(value, std::make_index_sequence<kMaxEnumerators>());
    } else if constexpr (std::is_same_v<Value, bool>) {
        return value ? "true" : "false";
    } else {
        return std::to_string(value);
    }
}

// Defines `kConfig` in a kernel's source.
template <HasFields Config>
std::string define_config(const Config& config) {
    return concat("constexpr ", detail::template_argument(detail::signature<Config>()), " kConfig",
                  initializer_of(config, ",\n    ").insert(1, "\n    "), ";\n\n");
}

}  // namespace gemmsmith::launch
