// A thin C++17 layer over gemmsmith.h: references, default arguments and exceptions.
#ifndef GEMMSMITH_GEMMSMITH_HPP
#define GEMMSMITH_GEMMSMITH_HPP

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>

#include "gemmsmith/gemmsmith.h"

// The inline namespace lets code built against different releases share a program.
namespace gemmsmith {
inline namespace v0_1 {

class Error : public std::runtime_error {
public:
    Error(gemmsmith_status status, const char* message) : std::runtime_error(message), status_(status) {}
    [[nodiscard]] gemmsmith_status status() const { return status_; }

private:
    gemmsmith_status status_;
};

// Throws Error for a failed C call: check(gemmsmith_set_num_sms(100)).
inline void check(gemmsmith_status status) {
    if (status != GEMMSMITH_OK) {
        throw Error(status, gemmsmith_last_error());
    }
}

using Tensor = gemmsmith_tensor;

struct Quantized {
    Tensor data;
    Tensor scales;
};

// As gemmsmith_gemm_options.
struct GemmOptions {
    std::optional<Tensor> c{};
    std::optional<Tensor> bias{};
    double alpha = 1;
    std::array<std::int64_t, 2> recipe_a{};
    std::array<std::int64_t, 2> recipe_b{};
    bool constant_weights = false;
};

// A gemmsmith_context with its size set. A stream converts to one.
struct Context : gemmsmith_context {
    Context(void* cuda_stream = nullptr) : gemmsmith_context{} {
        size = sizeof(gemmsmith_context);
        stream = cuda_stream;
    }
};

// d = c + alpha * a * transpose(b) + bias. See gemmsmith_fp8_gemm_nt.
inline void fp8_gemm_nt(const Quantized& a, const Quantized& b, const Tensor& d, const GemmOptions& options = {},
                        const Context& context = {}) {
    gemmsmith_gemm_options plain{};
    plain.size = sizeof(plain);
    plain.c = options.c ? &*options.c : nullptr;
    plain.bias = options.bias ? &*options.bias : nullptr;
    plain.alpha = &options.alpha;
    plain.recipe_a[0] = options.recipe_a[0];
    plain.recipe_a[1] = options.recipe_a[1];
    plain.recipe_b[0] = options.recipe_b[0];
    plain.recipe_b[1] = options.recipe_b[1];
    plain.constant_weights = options.constant_weights ? 1 : 0;
    check(gemmsmith_fp8_gemm_nt(&a.data, &a.scales, &b.data, &b.scales, &d, &plain, &context));
}

inline gemmsmith_stats stats() {
    gemmsmith_stats counters{};
    counters.size = sizeof(counters);
    check(gemmsmith_get_stats(&counters));
    return counters;
}

}  // namespace v0_1
}  // namespace gemmsmith

#endif
