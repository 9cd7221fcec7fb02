// The cp.async pipeline. Every thread copies its share of each stage, and one barrier for each stage both publishes the
// next stage and frees the previous one. Elements past K are zeros. Rows past the edge are not copied, since they only
// reach results that are never stored.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/portable/gemm/scheduler.cuh"
#include "kernels/ptx/staging.cuh"

namespace gemmsmith::portable {

// How an operand's rows are read from shared memory, which decides the order of their 16-byte chunks.
enum class Reading : u8 { kMatrices, kFp4Matrices, kWordPairs };

template <Reading kReading>
DEVICE_INLINE u32 chunk_offset(u32 row, u32 chunk) {
    if constexpr (kReading == Reading::kFp4Matrices) {
        return 64 * row + 16 * (chunk ^ row / 2 % 4);
    } else {
        return 128 * row + 16 * (chunk ^ (kReading == Reading::kMatrices ? row % 8 : row % 4 * 2));
    }
}

// Copies one operand's part of each stage in turn. `left` is how much of K remains from the stage's start on.
template <const PortableConfig& config, bool kIsB>
class OperandLoader {
public:
    DEVICE_INLINE OperandLoader(const PortableGemmParams& params, const Work& work)
        : operand_(kIsB ? params.b : params.a), row_stride_(operand_.packed ? work.span.pitch : operand_.row_stride) {
        const int first_row = kIsB ? work.tile.column : work.tile.row;
        const int rows = kIsB ? smaller(kRows, params.schedule.n - first_row) : work.tile.rows;
        const int row = static_cast<int>(threadIdx.x / kChunks);
        const int chunk = static_cast<int>(threadIdx.x % kChunks);
        rows_ = kept(rows - row);
        vector_start_ = kept(chunk * kVectorElements);
        place_ = opaque((kIsB ? config.b_offset() : 0) + chunk / kRowChunks * kRows * kRowBytes +
                        chunk_offset<kReading>(row, chunk % kRowChunks));
        from_ = operand_.data + work.tile.group * operand_.group_stride + work.span.first * operand_.stride_of_first +
                work.span.first_block * operand_.stride_of_block + (first_row + row) * row_stride_ + 16 * chunk;
        if constexpr (config.scaled()) {
            const MatrixView& scales = operand_.scales;
            const int scale_row = static_cast<int>(threadIdx.x % kRows);
            const int span = static_cast<int>(threadIdx.x / kRows);
            span_start_ = kept(scale_row < rows && span < kSpans ? span * kSpanElements : kNever);
            const int place = first_row + scale_row >> operand_.scale_row_shift;
            scales_ = scales.data + work.tile.group * scales.group_stride +
                      (kIsB && operand_.shuffled_scales ? shuffled_row(place) : place) * scales.row_stride +
                      work.span.first_block * scales.column_stride + scale_offset(span);
        }
    }

    // Leaves out any 16-byte vector in which K ends: copy_cut_vectors() takes those.
    DEVICE_INLINE void copy(u32 stage, int left) const {
        const int rows = left > 0 && !is_cut(left) ? rows_ : 0;
        const u8* from = from_;
#pragma unroll
        for (int pass = 0; pass < kRows; pass += kRowsPerPass) {
            ptx::copy_vector_async_if(pass < rows, stage + place_of(pass), from, left <= vector_start_);
            from += kRowsPerPass * row_stride_;
        }
        if constexpr (config.scaled()) {
            copy_scales(stage + (kIsB ? config.b_scales_offset() : config.a_scales_offset()), left);
        }
    }

    DEVICE_INLINE void copy_cut_vectors(u32 stage, int left) const {
        const int bytes = ceil_div(16 * smaller(left - vector_start_, kVectorElements), kVectorElements);
#pragma unroll 1
        for (int pass = 0; is_cut(left) && pass < rows_; pass += kRowsPerPass) {
            ptx::copy_part_of_vector_async(stage + place_of(pass), from_ + pass * row_stride_, bytes);
        }
    }

    DEVICE_INLINE void move_to_next_stage() {
        from_ += 16 * kChunks;
        if constexpr (config.scaled()) {
            scales_ += scale_offset(kSpans);
        }
    }

    DEVICE_INLINE void move_to_next_term(int stages) {
        from_ += operand_.group_stride - i64{16 * kChunks} * stages;
    }

private:
    static constexpr Reading kFp4Reading = kIsB ? Reading::kFp4Matrices : Reading::kWordPairs;
    static constexpr Reading kReading = config.has_fp4() ? kFp4Reading : Reading::kMatrices;
    static constexpr int kThreads = config.tiling.threads();
    static constexpr int kRows = kIsB ? config.tiling.n : config.tiling.m;
    static constexpr int kRowBytes = kIsB ? config.b_row_bytes() : PortableConfig::kRowBytes;
    static constexpr int kRowChunks = kRowBytes / 16;
    static constexpr int kVectorElements = config.block_elements() / kRowChunks;
    static constexpr int kChunks = config.tiling.slices * kRowChunks;  // of a row, over all slices
    static constexpr int kRowsPerPass = kThreads / kChunks;
    static constexpr int kSpans = config.tiling.slices * config.spans();
    static constexpr int kSpanElements = config.a.block_k;
    static constexpr int kNever = 0x7fffffff;

    static DEVICE_INLINE int kept(int value) {
        return static_cast<int>(opaque(value));
    }

    [[nodiscard]] DEVICE_INLINE bool is_cut(int left) const {
        return static_cast<u32>(left - vector_start_ - 1) < kVectorElements - 1;
    }

    [[nodiscard]] DEVICE_INLINE u32 place_of(int pass) const {
        return (place_ ^ chunk_offset<kReading>(pass % 8, 0)) + pass / 8 * 8 * kRowBytes;
    }

    [[nodiscard]] DEVICE_INLINE i64 scale_offset(int spans) const {
        return (config.a.has_mx_blocks() ? spans >> operand_.scale_k_shift : spans) * operand_.scales.column_stride;
    }

    // Each row and span gets its own copy of its scale, so that one mainloop serves every format.
    DEVICE_INLINE void copy_scales(u32 to, int left) const {
        static_assert(kThreads % kRows == 0);
#pragma unroll
        for (int pass = 0; pass < kSpans; pass += kThreads / kRows) {
            if (left > 0 && span_start_ != kNever) {
                ptx::copy_word_or_zeros_async(to + 4 * (pass * kRows + threadIdx.x), scales_ + scale_offset(pass),
                                              span_start_ < left - pass * kSpanElements);
            }
        }
    }

    const PortableOperand& operand_;
    i64 row_stride_;
    const u8* from_;
    int rows_;          // that are left, from this thread's first row on
    int vector_start_;  // this thread's first element in a stage
    u32 place_;
    const u8* scales_ = nullptr;
    int span_start_ = 0;
};

template <const PortableConfig& config>
class Pipeline {
public:
    DEVICE_INLINE Pipeline(const PortableGemmParams& params, const Work& work, u32 ring)
        : params_(params),
          a_(params, work),
          b_(params, work),
          ring_(opaque(ring)),
          ring_end_(opaque(ring + params.stages * config.stage_bytes())),
          filled_(ring),
          left_(work.span.length),
          terms_(config.sums_terms ? params.terms : 1),
          steps_(terms_ * ceil_div(left_, kStageElements)) {}

    // How many stages the tile takes.
    [[nodiscard]] DEVICE_INLINE int steps() const { return steps_; }

    DEVICE_INLINE void start() {
#pragma unroll 1
        for (int stage = 1; stage < params_.stages; ++stage) {
            if (stage > 1) {
                close_stage();
            }
            refill_a();
            refill_b();
        }
    }

    // Returns the next stage once it has landed. No thread may read the previous stage after this.
    DEVICE_INLINE u32 acquire() {
        close_stage();
        ptx::wait_for_copy_groups<PortableConfig::kMaxStages - 2>(params_.stages - 2);
        __syncthreads();
        return after(filled_);
    }

    // Both must be called between one acquire() and the next. They fill the stage that it freed.
    DEVICE_INLINE void refill_a() const {
        a_.copy(filled_, left_);
    }
    DEVICE_INLINE void refill_b() const {
        b_.copy(filled_, left_);
    }

private:
    static constexpr int kStageElements = config.tiling.slices * config.block_elements();

    DEVICE_INLINE void close_stage() {
        if (static_cast<u32>(left_ - 1) < kStageElements - 1) {
            a_.copy_cut_vectors(filled_, left_);
            b_.copy_cut_vectors(filled_, left_);
        }
        ptx::close_copy_group();
        filled_ = after(filled_);
        left_ -= kStageElements;
        a_.move_to_next_stage();
        b_.move_to_next_stage();
        if (config.sums_terms && left_ <= 0 && --terms_ > 0) {
            left_ = params_.k;
            a_.move_to_next_term(ceil_div(left_, kStageElements));
            b_.move_to_next_term(ceil_div(left_, kStageElements));
        }
    }

    [[nodiscard]] DEVICE_INLINE u32 after(u32 stage) const {
        const u32 next = stage + config.stage_bytes();
        return next == ring_end_ ? ring_ : next;
    }

    const PortableGemmParams& params_;
    OperandLoader<config, false> a_;
    OperandLoader<config, true> b_;
    u32 ring_;
    u32 ring_end_;
    u32 filled_;
    int left_;
    int terms_;
    int steps_;
};

}  // namespace gemmsmith::portable
