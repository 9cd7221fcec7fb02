// Reads and writes a struct as "name=integer ...", for the tools that list and force plans.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "core/error.h"

namespace gemmsmith::plan {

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

    template <typename Field>
    void operator()(const char* name, Field& field) {
        if (const auto entry = values_.extract(name)) {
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

struct FieldWriter {
    std::string text;

    template <typename Field>
    void operator()(const char* name, Field field) {
        text += concat(text.empty() ? "" : " ", name, "=", static_cast<std::int64_t>(field));
    }
};

}  // namespace gemmsmith::plan
