// Prepacked MXFP4: the layout in which `pack_weight` leaves a weight, so that a thread's 16-byte load holds its own
// fragments of wgmma's register operand. python/gemmsmith/_ops/pack_weight.py writes it.
//
// A *slab* is the 16 rows that one warp multiplies. Its codes fill the bytes that those rows had, and its scales are
// one row of their tensor. A *step* is 32 elements of K, which have one scale and take one wgmma.
//
//     codes   [K / 64][row % 8][lane % 4][step % 2][row / 8]      words of eight codes
//     scales  [1 + ceil(K / 128)][row % 8][row / 8][step % 4]     bytes. The first record is the header
//
// In the header, a row's first byte is its *base*, and the later records hold each scale less that base, modulo 256. If
// the row's second byte is 0, the row *folds*: those differences are at most kMostFoldedShift, except in blocks of
// zeros, so E4M3 holds every weight over the base exactly. A slab's rows all fold, or else all have a base of 0.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/integers.h"

namespace gemmsmith::prepacked {

constexpr int kSlabRows = 16;
constexpr int kMultipleOfK = 64;
constexpr int kBlockBytes = kSlabRows * kScaleBlock / 2;  // of a slab's codes, for 128 of K
constexpr int kRecordBytes = kSlabRows * kScaleBlock / kMxScaleBlock;
constexpr int kMostFoldedShift = 11;

// The bytes of a slab's scales.
constexpr i64 scale_bytes(i64 k) {
    return kRecordBytes * (1 + (k + kScaleBlock - 1) / kScaleBlock);
}

// Where a row's four bytes are in each record of its slab.
constexpr int record_offset(int row) {
    return row % 8 * 8 + row % kSlabRows / 8 * 4;
}

// Where the word with element k of a row is in its slab.
constexpr i64 word_offset(int row, int k) {
    return i64{k / kMultipleOfK} * (kBlockBytes / 2) +
           (row % 8 * 64 + k % 16 / 4 * 16 + k / 32 % 2 * 8 + row % kSlabRows / 8 * 4);
}

// The code of element k in its word. The magnitudes of 4 * lane + i and of 16 more are in nibbles i and 4 + i, where
// they select bytes of a table. Their signs are the top bits of the high and the low half of byte i, so that each
// reaches its place in the E4M3 with at most a shift.
constexpr u32 code_in(u32 word, int k) {
    const int half = k / 16 % 2;
    const int i = k % 4;
    return (word >> (16 * half + 4 * i) & 7) | (word >> (8 * i + 7 - 4 * half) & 1) << 3;
}

}  // namespace gemmsmith::prepacked
