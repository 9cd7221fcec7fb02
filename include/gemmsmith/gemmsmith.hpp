// A thin C++17 layer over gemmsmith.h: references, default arguments and exceptions.
#ifndef GEMMSMITH_GEMMSMITH_HPP
#define GEMMSMITH_GEMMSMITH_HPP

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <vector>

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
    bool use_psum_layout = false;
    std::int64_t expected_m = 0;
    std::vector<std::int64_t> ks_cpu{};
    std::optional<bool> use_padded_sf_layout{};
    std::optional<Tensor> d_scales{};
};

// A gemmsmith_context with its size set. A stream converts to one.
struct Context : gemmsmith_context {
    Context(void* cuda_stream = nullptr) : gemmsmith_context{} {
        size = sizeof(gemmsmith_context);
        stream = cuda_stream;
    }
};

namespace detail {

template <typename Function, typename... Tensors>
void gemm(Function function, const GemmOptions& options, const Context& context, const Tensors*... tensors) {
    gemmsmith_gemm_options plain{};
    plain.size = sizeof(plain);
    plain.c = options.c ? &*options.c : nullptr;
    plain.bias = options.bias ? &*options.bias : nullptr;
    plain.d_scales = options.d_scales ? &*options.d_scales : nullptr;
    plain.alpha = &options.alpha;
    plain.recipe_a[0] = options.recipe_a[0];
    plain.recipe_a[1] = options.recipe_a[1];
    plain.recipe_b[0] = options.recipe_b[0];
    plain.recipe_b[1] = options.recipe_b[1];
    plain.constant_weights = options.constant_weights ? 1 : 0;
    plain.use_psum_layout = options.use_psum_layout ? 1 : 0;
    plain.expected_m = options.expected_m;
    plain.ks_cpu = options.ks_cpu.empty() ? nullptr : options.ks_cpu.data();
    plain.ks_cpu_count = static_cast<std::int64_t>(options.ks_cpu.size());
    if (options.use_padded_sf_layout) {
        plain.use_padded_sf_layout = *options.use_padded_sf_layout ? 1 : -1;
    }
    check(function(tensors..., &plain, &context));
}

}  // namespace detail

// gemmsmith.h describes each GEMM, under the same name with gemmsmith_ in front.

inline void fp8_gemm_nt(const Quantized& a, const Quantized& b, const Tensor& d, const GemmOptions& options = {},
                        const Context& context = {}) {
    detail::gemm(gemmsmith_fp8_gemm_nt, options, context, &a.data, &a.scales, &b.data, &b.scales, &d);
}

inline void fp8_gemm_nn(const Quantized& a, const Quantized& b, const Tensor& d, const GemmOptions& options = {},
                        const Context& context = {}) {
    detail::gemm(gemmsmith_fp8_gemm_nn, options, context, &a.data, &a.scales, &b.data, &b.scales, &d);
}

inline void fp8_gemm_tn(const Quantized& a, const Quantized& b, const Tensor& d, const GemmOptions& options = {},
                        const Context& context = {}) {
    detail::gemm(gemmsmith_fp8_gemm_tn, options, context, &a.data, &a.scales, &b.data, &b.scales, &d);
}

inline void fp8_gemm_tt(const Quantized& a, const Quantized& b, const Tensor& d, const GemmOptions& options = {},
                        const Context& context = {}) {
    detail::gemm(gemmsmith_fp8_gemm_tt, options, context, &a.data, &a.scales, &b.data, &b.scales, &d);
}

inline void bf16_gemm_nt(const Tensor& a, const Tensor& b, const Tensor& d, const GemmOptions& options = {},
                         const Context& context = {}) {
    detail::gemm(gemmsmith_bf16_gemm_nt, options, context, &a, &b, &d);
}

inline void bf16_gemm_nn(const Tensor& a, const Tensor& b, const Tensor& d, const GemmOptions& options = {},
                         const Context& context = {}) {
    detail::gemm(gemmsmith_bf16_gemm_nn, options, context, &a, &b, &d);
}

inline void bf16_gemm_tn(const Tensor& a, const Tensor& b, const Tensor& d, const GemmOptions& options = {},
                         const Context& context = {}) {
    detail::gemm(gemmsmith_bf16_gemm_tn, options, context, &a, &b, &d);
}

inline void bf16_gemm_tt(const Tensor& a, const Tensor& b, const Tensor& d, const GemmOptions& options = {},
                         const Context& context = {}) {
    detail::gemm(gemmsmith_bf16_gemm_tt, options, context, &a, &b, &d);
}

inline void m_grouped_fp8_gemm_nt_contiguous(const Quantized& a, const Quantized& b, const Tensor& d,
                                             const Tensor& grouped_layout, const GemmOptions& options = {},
                                             const Context& context = {}) {
    detail::gemm(gemmsmith_m_grouped_fp8_gemm_nt_contiguous, options, context, &a.data, &a.scales, &b.data, &b.scales,
                 &d, &grouped_layout);
}

inline void m_grouped_fp8_gemm_nn_contiguous(const Quantized& a, const Quantized& b, const Tensor& d,
                                             const Tensor& grouped_layout, const GemmOptions& options = {},
                                             const Context& context = {}) {
    detail::gemm(gemmsmith_m_grouped_fp8_gemm_nn_contiguous, options, context, &a.data, &a.scales, &b.data, &b.scales,
                 &d, &grouped_layout);
}

inline void m_grouped_bf16_gemm_nt_contiguous(const Tensor& a, const Tensor& b, const Tensor& d,
                                              const Tensor& grouped_layout, const GemmOptions& options = {},
                                              const Context& context = {}) {
    detail::gemm(gemmsmith_m_grouped_bf16_gemm_nt_contiguous, options, context, &a, &b, &d, &grouped_layout);
}

inline void m_grouped_bf16_gemm_nn_contiguous(const Tensor& a, const Tensor& b, const Tensor& d,
                                              const Tensor& grouped_layout, const GemmOptions& options = {},
                                              const Context& context = {}) {
    detail::gemm(gemmsmith_m_grouped_bf16_gemm_nn_contiguous, options, context, &a, &b, &d, &grouped_layout);
}

inline void m_grouped_fp8_gemm_nt_masked(const Quantized& a, const Quantized& b, const Tensor& d,
                                         const Tensor& masked_m, const GemmOptions& options = {},
                                         const Context& context = {}) {
    detail::gemm(gemmsmith_m_grouped_fp8_gemm_nt_masked, options, context, &a.data, &a.scales, &b.data, &b.scales, &d,
                 &masked_m);
}

inline void m_grouped_bf16_gemm_nt_masked(const Tensor& a, const Tensor& b, const Tensor& d, const Tensor& masked_m,
                                          const GemmOptions& options = {}, const Context& context = {}) {
    detail::gemm(gemmsmith_m_grouped_bf16_gemm_nt_masked, options, context, &a, &b, &d, &masked_m);
}

inline void k_grouped_fp8_gemm_nt_contiguous(const Quantized& a, const Quantized& b, const Tensor& d,
                                             const Tensor& grouped_layout, const GemmOptions& options = {},
                                             const Context& context = {}) {
    detail::gemm(gemmsmith_k_grouped_fp8_gemm_nt_contiguous, options, context, &a.data, &a.scales, &b.data, &b.scales,
                 &d, &grouped_layout);
}

inline void k_grouped_fp8_gemm_tn_contiguous(const Quantized& a, const Quantized& b, const Tensor& d,
                                             const Tensor& grouped_layout, const GemmOptions& options = {},
                                             const Context& context = {}) {
    detail::gemm(gemmsmith_k_grouped_fp8_gemm_tn_contiguous, options, context, &a.data, &a.scales, &b.data, &b.scales,
                 &d, &grouped_layout);
}

inline void k_grouped_bf16_gemm_tn_contiguous(const Tensor& a, const Tensor& b, const Tensor& d,
                                              const Tensor& grouped_layout, const GemmOptions& options = {},
                                              const Context& context = {}) {
    detail::gemm(gemmsmith_k_grouped_bf16_gemm_tn_contiguous, options, context, &a, &b, &d, &grouped_layout);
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
