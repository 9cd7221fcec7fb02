#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "core/error.h"

namespace gemmsmith {

// Whether `call` throws an invalid-argument Error whose text holds every one of `phrases`.
inline testing::AssertionResult refuses(const std::function<void()>& call,
                                        std::initializer_list<std::string_view> phrases) {
    try {
        call();
    } catch (const Error& error) {
        if (error.kind() != ErrorKind::kInvalidArgument) {
            return testing::AssertionFailure() << "the wrong kind of error: " << error.what();
        }
        for (const std::string_view phrase : phrases) {
            if (std::string_view(error.what()).find(phrase) == std::string_view::npos) {
                return testing::AssertionFailure() << "'" << phrase << "' is not in: " << error.what();
            }
        }
        return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the call was accepted";
}

}  // namespace gemmsmith
