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

// Copies one operand's part of each stage in turn.
template <const PortableConfig& config, bool kIsB>
class OperandLoader {
public:
    explicit DEVICE_INLINE OperandLoader(const PortableGemmParams& params) : operand_(kIsB ? params.b : params.a) {}

    DEVICE_INLINE void move_to(const PortableGemmParams& params, const Work& work) {
        row_stride_ = operand_.packed ? work.span.pitch : operand_.row_stride;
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
            const int scale_row = static_cast<int>(threadIdx.x % kScalesDown) * kBlockRows;
            const int span = static_cast<int>(threadIdx.x / kScalesDown);
            span_start_ = kept(scale_row < rows && span < kSpans ? span * kSpanElements : kNever);
            const int place = first_row + scale_row >> operand_.scale_row_shift;
            scales_ = scales.data + work.tile.group * scales.group_stride +
                      (kIsB && operand_.shuffled_scales ? shuffled_row(place) : place) * scales.row_stride +
                      work.span.first_block * scales.column_stride + scale_offset(span);
        }
    }

    DEVICE_INLINE void copy_whole_stage_if(bool copies, u32 stage) const {
        for_each_vector<true>(stage, copies ? rows_ : 0,
                              [](bool exists, u32 to, const u8* from) { ptx::copy_vector_async_if(exists, to, from); });
        for_each_scale(stage, [&](bool exists, u32 to, const u8* from, int /*start*/) {
            ptx::copy_word_async_if(copies && exists, to, from);
        });
    }

    // K ends `left` elements after the stage's start.
    DEVICE_INLINE void copy_last_stage(u32 stage, int left) const {
        const int elements = larger(smaller(left - vector_start_, kVectorElements), 0);
        const int bytes = static_cast<int>(ceil_div(16U * elements, kVectorElements));
        constexpr bool kHasSpareRegisters = config.scaled() || config.tiling.m < 128;
        for_each_vector<kHasSpareRegisters>(stage, rows_, [&](bool exists, u32 to, const u8* from) {
            if (exists) {
                ptx::copy_part_of_vector_async(to, from, bytes);
            }
        });
        for_each_scale(stage, [&](bool exists, u32 to, const u8* from, int start) {
            if (exists) {
                ptx::copy_word_or_zeros_async(to, from, start < left);
            }
        });
    }

    DEVICE_INLINE void move_to_next_stage() {
        from_ += 16 * kChunks;
        if constexpr (config.scaled()) {
            scales_ += scale_offset(kSpans);
        }
    }

    DEVICE_INLINE void move_to_next_term(int stages) { from_ += operand_.group_stride - i64{16 * kChunks} * stages; }

private:
    static constexpr Reading kFp4Reading = kIsB ? Reading::kFp4Matrices : Reading::kWordPairs;
    static constexpr Reading kReading = config.has_fp4() ? kFp4Reading : Reading::kMatrices;
    static constexpr int kThreads = config.tiling.threads();
    static constexpr int kRows = kIsB ? config.tiling.n : config.tiling.m;
    static constexpr int kBlockRows = kIsB ? config.b.block_rows : 1;
    static constexpr int kScalesDown = kIsB ? config.b_scale_rows() : kRows;
    static constexpr int kRowBytes = kIsB ? config.b_row_bytes() : PortableConfig::kRowBytes;
    static constexpr int kRowChunks = kRowBytes / 16;
    static constexpr int kVectorElements = config.block_elements() / kRowChunks;
    static constexpr int kChunks = config.tiling.slices * kRowChunks;  // of a row, over all slices
    static constexpr int kRowsPerPass = kThreads / kChunks;
    static constexpr int kSpans = config.tiling.slices * config.spans();
    static constexpr int kSpanElements = config.a.block_k;
    static constexpr int kNever = 0x7fffffff;

    static DEVICE_INLINE int kept(int value) { return static_cast<int>(opaque(value)); }

    template <bool kUnrolls, typename Copy>
    DEVICE_INLINE void for_each_vector(u32 stage, int rows, const Copy& copy) const {
        const u8* from = from_;
#pragma unroll(kUnrolls ? kRows : 1)
        for (int pass = 0; pass < kRows; pass += kRowsPerPass) {
            copy(pass < rows, stage + (place_ ^ chunk_offset<kReading>(pass % 8, 0)) + pass / 8 * 8 * kRowBytes, from);
            from += kRowsPerPass * row_stride_;
        }
    }

    [[nodiscard]] DEVICE_INLINE i64 scale_offset(int spans) const {
        return (config.a.has_mx_blocks() ? spans >> operand_.scale_k_shift : spans) * operand_.scales.column_stride;
    }

    // Calls copy(whether it exists, to, from, the span's first element in the stage).
    template <typename Copy>
    DEVICE_INLINE void for_each_scale(u32 stage, const Copy& copy) const {
        static_assert(kThreads % kScalesDown == 0);
        const u32 to = stage + (kIsB ? config.b_scales_offset() : config.a_scales_offset()) + 4 * threadIdx.x;
#pragma unroll
        for (int pass = 0; pass < kSpans; pass += kThreads / kScalesDown) {
            const bool exists = span_start_ != kNever;
            copy(exists, to + 4 * pass * kScalesDown, scales_ + scale_offset(pass),
                 exists ? span_start_ + pass * kSpanElements : 0);
        }
    }

    const PortableOperand& operand_;
    i64 row_stride_ = 0;
    const u8* from_ = nullptr;
    int rows_ = 0;          // that are left, from this thread's first row on
    int vector_start_ = 0;  // this thread's first element in a stage
    u32 place_ = 0;
    const u8* scales_ = nullptr;
    int span_start_ = 0;
};

template <const PortableConfig& config>
class Pipeline {
public:
    DEVICE_INLINE Pipeline(const PortableGemmParams& params, u32 ring)
        : params_(params),
          a_(params),
          b_(params),
          ring_(opaque(ring)),
          ring_end_(opaque(ring + params.stages * config.stage_bytes())) {}

    // A tile starts at the ring's first stage.
    DEVICE_INLINE void move_to(const Work& work) {
        a_.move_to(params_, work);
        b_.move_to(params_, work);
        free_ = ring_;
        left_ = work.span.length;
        terms_ = config.sums_terms ? params_.terms : 1;
    }

    // How many stages the tile takes.
    [[nodiscard]] DEVICE_INLINE int stages_of(const Work& work) const {
        return (config.sums_terms ? params_.terms : 1) * ceil_div(work.span.length, kStageElements);
    }

    // All the stages but one must be filled before a tile's first acquire().
    DEVICE_INLINE void fill(int stages) {
#pragma unroll 1
        for (; stages > 0; --stages) {
            refill_a();
            refill_b();
            finish_refill();
        }
    }

    // Returns the next stage once it has landed. No thread may read the previous stage after this.
    DEVICE_INLINE u32 acquire() const {
        ptx::wait_for_copy_groups<config.tiling.max_stages - 2>(params_.stages - 2);
        __syncthreads();
        return after(free_);
    }

    // These three must be called between one acquire() and the next, and fill the stage that it freed. The first two
    // have no branch, so that their copies can stand between MMAs.
    DEVICE_INLINE void refill_a() const {
        a_.copy_whole_stage_if(left_ >= kStageElements, free_);
    }
    DEVICE_INLINE void refill_b() const {
        b_.copy_whole_stage_if(left_ >= kStageElements, free_);
    }
    DEVICE_INLINE void finish_refill() {
        if (left_ > 0 && left_ < kStageElements) {
            a_.copy_last_stage(free_, left_);
            b_.copy_last_stage(free_, left_);
        }
        ptx::close_copy_group();
        free_ = after(free_);
        left_ -= kStageElements;
        a_.move_to_next_stage();
        b_.move_to_next_stage();
        if (config.sums_terms && left_ <= 0 && --terms_ > 0) {
            left_ = params_.k;
            a_.move_to_next_term(ceil_div(left_, kStageElements));
            b_.move_to_next_term(ceil_div(left_, kStageElements));
        }
    }

private:
    static constexpr int kStageElements = config.tiling.slices * config.block_elements();

    [[nodiscard]] DEVICE_INLINE u32 after(u32 stage) const {
        const u32 next = stage + config.stage_bytes();
        return next == ring_end_ ? ring_ : next;
    }

    const PortableGemmParams& params_;
    OperandLoader<config, false> a_;
    OperandLoader<config, true> b_;
    u32 ring_;
    u32 ring_end_;
    u32 free_ = 0;  // the stage that is filled next
    int left_ = 0;  // of K, from that stage's start on
    int terms_ = 0;
};

}  // namespace gemmsmith::portable
