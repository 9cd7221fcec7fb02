// The ring of stages. Every thread copies its share of each, and one barrier a stage both publishes the next stage and
// frees the last. What lies past K is zero. Rows past the edge are not copied, since they only spoil unused sums.
#pragma once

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

template <PortableConfig config, bool kIsB>
class OperandLoader {
public:
    static constexpr Reading kFp4Reading = kIsB ? Reading::kFp4Matrices : Reading::kWordPairs;
    static constexpr Reading kReading = config.has_fp4() ? kFp4Reading : Reading::kMatrices;

    DEVICE_INLINE OperandLoader(const PortableGemmParams& params, const Work& work)
        : operand_(kIsB ? params.b : params.a),
          rows_(kIsB ? params.schedule.n - work.tile.column : work.tile.rows),
          row_stride_(operand_.packed ? work.span.pitch : operand_.row_stride) {
        const int first_row = kIsB ? work.tile.column : work.tile.row;
        from_ = operand_.data + work.tile.group * operand_.group_stride + work.span.first * operand_.stride_of_first +
                work.span.first_block * operand_.stride_of_block + (first_row + thread_row()) * row_stride_ +
                16 * thread_chunk();
        const ScaleParams& scales = operand_.scales;
        scales_ = scales.data + work.tile.group * scales.group_stride + work.span.first_block * scales.block_stride +
                  (first_row + static_cast<int>(threadIdx.x % kRows) >> operand_.scale_row_shift) * scales.row_stride;
    }

    // The stage's elements start at `first`, and `left` of K remain from there on.
    DEVICE_INLINE void copy(u32 stage, int first, int left) const {
        constexpr int kRowsPerPass = kThreads / kChunks;
        const int chunk = thread_chunk();
        const int rows = left > 0 ? smaller(rows_, kRows) - thread_row() : 0;
        const int bytes = clamp_small(bytes_in(smaller(left, kStageElements)) - 16 * chunk);
        const u32 slice = stage + (kIsB ? config.b_offset() : 0) + chunk / kRowChunks * kRows * kRowBytes;
        const u8* from = from_ + (kIsFp4 ? i64{first / 2} : i64{first} * bytes_of(config.a));
#pragma unroll
        for (int pass = 0; pass < kRows; pass += kRowsPerPass) {
            const u32 to = slice + chunk_offset<kReading>(thread_row() + pass % 8, chunk % kRowChunks);
            ptx::copy_padded_vector_async_if(pass < rows, to + pass / 8 * 8 * kRowBytes, from, bytes);
            from += kRowsPerPass * row_stride_;
        }
        if constexpr (config.scaled()) {
            copy_scales(stage + (kIsB ? config.b_scales_offset() : config.a_scales_offset()), first, left);
        }
    }

    DEVICE_INLINE void move_to_next_term() {
        from_ += operand_.group_stride;
    }

private:
    static constexpr bool kIsFp4 = kIsB && config.has_fp4();
    static constexpr int kThreads = config.tiling.threads();
    static constexpr int kRows = kIsB ? config.tiling.n : config.tiling.m;
    static constexpr int kRowBytes = kIsB ? config.b_row_bytes() : PortableConfig::kRowBytes;
    static constexpr int kRowChunks = kRowBytes / 16;
    static constexpr int kChunks = config.tiling.slices * kRowChunks;  // of a row, over all slices
    static constexpr int kStageElements = config.tiling.slices * config.block_elements();

    static DEVICE_INLINE int thread_row() {
        return static_cast<int>(threadIdx.x / kChunks);
    }
    static DEVICE_INLINE int thread_chunk() {
        return static_cast<int>(threadIdx.x % kChunks);
    }
    static DEVICE_INLINE int clamp_small(int bytes) {
        return smaller(larger(bytes, 0), 16);
    }
    static DEVICE_INLINE int bytes_in(int elements) {
        return kIsFp4 ? (elements + 1) >> 1 : elements * bytes_of(config.a);
    }

    // Each row and span gets its own copy of its scale, so that one main loop serves every recipe.
    DEVICE_INLINE void copy_scales(u32 to, int first, int left) const {
        static_assert(kThreads % kRows == 0);
        constexpr int kSpanElements = kScaleBlock / config.spans();
        constexpr int kSpans = config.tiling.slices * config.spans();
        const bool row_exists = static_cast<int>(threadIdx.x % kRows) < rows_;
#pragma unroll
        for (int pass = 0; pass < kSpans; pass += kThreads / kRows) {
            const int span = pass + static_cast<int>(threadIdx.x / kRows);
            const int shift = config.fine_scales ? operand_.scale_k_shift : 0;
            const u8* from =
                scales_ + (static_cast<u32>(first) / kSpanElements + span >> shift) * operand_.scales.block_stride;
            if (left > 0 && (kThreads / kRows <= kSpans || span < kSpans)) {
                ptx::copy_word_or_zeros_async(to + 4 * (pass * kRows + threadIdx.x), from,
                                              row_exists && span * kSpanElements < left);
            }
        }
    }

    const PortableOperand& operand_;
    int rows_;
    i64 row_stride_;
    const u8* from_;
    const u8* scales_;
};

template <PortableConfig config>
class Pipeline {
public:
    DEVICE_INLINE Pipeline(const PortableGemmParams& params, const Work& work, u32 ring)
        : params_(params),
          a_(params, work),
          b_(params, work),
          ring_(ring),
          filled_(ring),
          length_(work.span.length),
          steps_((config.sums_terms ? params.terms : 1) * ceil_div(length_, kStageElements)),
          unfilled_(steps_) {}

    // How many stages the tile takes.
    [[nodiscard]] DEVICE_INLINE int steps() const { return steps_; }

    DEVICE_INLINE void start() {
#pragma unroll 1
        for (int stage = 1; stage < params_.stages; ++stage) {
            refill_a();
            refill_b();
        }
        read_ = filled_;
    }

    // Returns the next stage once it has landed. No thread may read the one before again.
    DEVICE_INLINE u32 acquire() {
        unrolled<PortableConfig::kMaxStages - 1>(
            [&](auto pending) { ptx::wait_for_copy_groups_if<pending>(params_.stages == pending + 2); });
        __syncthreads();
        read_ = after(read_);
        return read_;
    }

    // Together these two start the copies into the stage that the last acquire() freed.
    DEVICE_INLINE void refill_a() const {
        a_.copy(filled_, first_, left());
    }

    DEVICE_INLINE void refill_b() {
        b_.copy(filled_, first_, left());
        ptx::close_copy_group();
        filled_ = after(filled_);
        --unfilled_;
        first_ += unfilled_ > 0 ? kStageElements : 0;
        if (config.sums_terms && first_ >= length_) {
            first_ = 0;
            a_.move_to_next_term();
            b_.move_to_next_term();
        }
    }

private:
    static constexpr int kStageElements = config.tiling.slices * config.block_elements();

    [[nodiscard]] DEVICE_INLINE int left() const {
        return unfilled_ > 0 ? length_ - first_ : 0;
    }

    [[nodiscard]] DEVICE_INLINE u32 after(u32 stage) const {
        const u32 next = stage + config.stage_bytes();
        return next == ring_ + params_.stages * config.stage_bytes() ? ring_ : next;
    }

    const PortableGemmParams& params_;
    OperandLoader<config, false> a_;
    OperandLoader<config, true> b_;
    u32 ring_;
    u32 filled_;
    u32 read_ = 0;
    int length_;
    int steps_;
    int unfilled_;
    int first_ = 0;
};

}  // namespace gemmsmith::portable
