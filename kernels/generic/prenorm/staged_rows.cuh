// An operand's part of a stage, when a block's own threads fill it: rows along K, in vectors of 16 bytes.
#pragma once

#include "kernels/generic/prenorm/params.h"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/staging.cuh"

namespace gemmsmith::generic {

// The thread's index, in a form that ptxas cannot see through. From threadIdx it works addresses out again in every
// step, or keeps their parts from one tile to the next, and spills. The whole warp must call it.
DEVICE_INLINE u32 opaque_thread_index() {
    return __shfl_sync(kAllLanes, threadIdx.x, lane_index());
}

// Addresses are those of the ring's first stage, and `stage` is the offset from there in bytes.
template <int kRows, int kDepth, int kElementBytes>
class StagedRows {
    static constexpr int kElements = 16 / kElementBytes;
    static constexpr int kVectors = kDepth / kElements;
    static constexpr int kRowBytes = 16 * kVectors;
    static constexpr int kRowsPerPass = PrenormConfig::kThreads / kVectors;
    static_assert(kVectors % 8 == 0 && kRowsPerPass % 2 == 0);

    // Eight lanes read at once, from two rows: four neighbouring vectors of BF16, or every other one of FP32.
    // An odd row's vectors change places so as to lie in the banks that the even row leaves free.
    DEVICE_INLINE static u32 offset(int row, int vector) {
        return row * kRowBytes + 16 * (vector ^ (row % 2 * (kElementBytes == 2 ? 4 : 1)));
    }

public:
    // A thread copies the same vector of every kRowsPerPass-th row, for one stage after another.
    class Writer {
    public:
        DEVICE_INLINE Writer(u32 address, const PrenormInput& input, int first_row, int first_element) {
            const u32 thread = opaque_thread_index();
            const int row = static_cast<int>(thread / kVectors);
            const int vector = static_cast<int>(thread % kVectors);
            from_ = input.data + (first_row + row) * input.row_stride +
                    (first_element + vector * kElements) * input.element_stride;
            to_ = address + offset(row, vector);
            rows_ = smaller(kRows, input.rows - first_row) - row;
        }

        // `length` is what is left of K. Rows past the edge keep what they held, which reaches no sum that is stored.
        DEVICE_INLINE void fill(u32 stage, const PrenormInput& input, int length) {
            if (input.in_vectors && length >= kDepth) {
                const u8* from = from_;
#pragma unroll
                for (int below = 0; below < kRows; below += kRowsPerPass) {
                    if (below < rows_) {
                        ptx::copy_vector_async(to_ + stage + below * kRowBytes, from);
                    }
                    from += kRowsPerPass * input.row_stride;
                }
            } else {
                fill_with_care(to_ + stage, from_, rows_, input, length);
            }
            from_ += kDepth * input.element_stride;
        }

    private:
        // For any strides, and for the end of K, past which it gives zeros. Inlined, it would cost the loop registers.
        __device__ __noinline__ static void fill_with_care(u32 to, const u8* from, int rows, const PrenormInput& input,
                                                           int length) {
            const int elements = length - static_cast<int>(threadIdx.x % kVectors) * kElements;
#pragma unroll 1
            for (int below = 0; below < rows; below += kRowsPerPass) {
                if (input.in_vectors && elements >= kElements) {
                    ptx::copy_vector_async(to + below * kRowBytes, from);
                } else {
                    copy_elements(to + below * kRowBytes, from, input.element_stride, elements);
                }
                from += kRowsPerPass * input.row_stride;
            }
        }

        DEVICE_INLINE static void copy_elements(u32 to, const u8* from, i64 stride, int count) {
            u32 words[4] = {};
#pragma unroll
            for (int i = 0; i < kElements; ++i) {
                if (i < count) {
                    const u32 bits = kElementBytes == 2 ? ptx::load_global_16(from) : ptx::load_global_32(from);
                    words[i * kElementBytes / 4] |= bits << (8 * (i * kElementBytes % 4));
                }
                from += stride;
            }
            ptx::store_shared_words(to, words);
        }

        const u8* from_;
        u32 to_;
        int rows_;  // from this thread's first to the edge
    };

    // Lane 4g + q reads elements 8q to 8q + 7 from `first_element`, of row g and of every eighth one after it.
    class Reader {
    public:
        // `first_row` is even, and `first_element` a multiple of 32.
        DEVICE_INLINE Reader(u32 address, int first_row, int first_element, int lane)
            : from_(address + offset(first_row + lane / 4, (first_element + 8 * (lane % 4)) / kElements)) {}

        DEVICE_INLINE void read(u32 (&words)[2 * kElementBytes], u32 stage, int below) const {
#pragma unroll
            for (int part = 0; part < 8 / kElements; ++part) {
                const uint4 vector = ptx::load_shared_128((from_ ^ 16 * part) + stage + below * kRowBytes);
                words[4 * part] = vector.x;
                words[4 * part + 1] = vector.y;
                words[4 * part + 2] = vector.z;
                words[4 * part + 3] = vector.w;
            }
        }

    private:
        u32 from_;
    };
};

}  // namespace gemmsmith::generic
