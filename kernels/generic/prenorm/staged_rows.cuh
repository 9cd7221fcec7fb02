// One operand's part of a pipeline stage, filled with cp.async: K-major rows, in vectors of 16 bytes.
#pragma once

#include "kernels/generic/load_strided.cuh"
#include "kernels/generic/prenorm/params.h"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/staging.cuh"

namespace gemmsmith::generic {

template <int kRows, int kDepth, int kElementBytes>
class StagedRows {
    static constexpr int kElements = 16 / kElementBytes;
    static constexpr int kVectors = kDepth / kElements;
    static constexpr int kRowBytes = 16 * kVectors;
    static constexpr int kRowsPerPass = PrenormConfig::kThreads / kVectors;
    static_assert(kVectors % 8 == 0 && kRowsPerPass % 2 == 0);

    // Eight lanes read at once, from two rows: four adjacent vectors of BF16, or every other one of FP32.
    // An odd row's vectors are swizzled into the banks that the even row leaves free.
    DEVICE_INLINE static u32 offset(int row, int vector) {
        return row * kRowBytes + 16 * (vector ^ (row % 2 * (kElementBytes == 2 ? 4 : 1)));
    }

public:
    // A thread copies the same vector of every kRowsPerPass-th row, for one stage after another.
    class Writer {
    public:
        DEVICE_INLINE Writer(u32 address, const TypedView& input, int rows, int first_row, int first_element) {
            const u32 thread = opaque(threadIdx.x);  // or ptxas recomputes the addresses in every stage
            const int row = static_cast<int>(thread / kVectors);
            const int vector = static_cast<int>(thread % kVectors);
            from_ = input.data + (first_row + row) * input.row_stride +
                    (first_element + vector * kElements) * input.column_stride;
            to_ = address + offset(row, vector);
            rows_ = smaller(kRows, rows - first_row) - row;
        }

        // `length` is what is left of K. Rows past the edge keep stale data, which reaches no stored result.
        DEVICE_INLINE void fill(u32 stage, const TypedView& input, int length) {
            if (input.has_vectors && length >= kDepth) {
                const u8* from = from_;
#pragma unroll
                for (int below = 0; below < kRows; below += kRowsPerPass) {
                    if (below < rows_) {
                        ptx::copy_vector_async(to_ + stage + below * kRowBytes, from);
                    }
                    from += kRowsPerPass * input.row_stride;
                }
            } else {
                fill_slowly(to_ + stage, from_, rows_, input, length);
            }
            from_ += kDepth * input.column_stride;
        }

    private:
        // Handles any strides, and zero-fills past the end of K. Inlined, it would cost the mainloop registers.
        __device__ __noinline__ static void fill_slowly(u32 to, const u8* from, int rows, const TypedView& input,
                                                        int length) {
            const int elements = length - static_cast<int>(threadIdx.x % kVectors) * kElements;
#pragma unroll 1
            for (int below = 0; below < rows; below += kRowsPerPass) {
                if (input.has_vectors && elements >= kElements) {
                    ptx::copy_vector_async(to + below * kRowBytes, from);
                } else {
                    u32 words[4] = {};
                    load_strided<kElementBytes>(words, from, input.column_stride, elements);
                    ptx::store_shared_words(to + below * kRowBytes, words);
                }
                from += kRowsPerPass * input.row_stride;
            }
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
