#pragma once

// Lists a struct's fields, inside the struct and in their order. From this one list src/launch/fields.h derives the
// struct's "name=value" text, its parser and its designated initialiser in generated kernel source.
#define GEMMSMITH_FIELDS(...)                                \
    static constexpr const char* kFieldNames = #__VA_ARGS__; \
    template <typename Apply>                                \
    constexpr void apply_to_fields(Apply apply) {            \
        apply(__VA_ARGS__);                                  \
    }
