// Copies of a problem's memory on the host, whichever device has it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/problems/gemm.h"

namespace gemmsmith::dispatch {

// Reads one device's memory as it is after the work queued on one stream. `call` is for messages.
class Reader {
public:
    Reader(const char* call, Device device, void* stream) : call_(call), device_(device), stream_(stream) {}

    // False while the stream is being captured into a graph, and while calls only compile kernels or list plans: their
    // tensors may then hold anything, and nothing is written.
    [[nodiscard]] bool can_read() const;
    void read(void* to, const void* from, std::size_t bytes) const;

private:
    const char* call_;
    Device device_;
    void* stream_;
};

// A matrix that owns its memory. The copy of an absent matrix is absent.
class HostMatrix {
public:
    // Row-major without padding, and filled with zeros.
    HostMatrix(DType dtype, std::int64_t rows, std::int64_t columns, std::int64_t groups = 1);
    // All of `source`, with its strides.
    static HostMatrix copy(const Matrix& source, std::int64_t rows, std::int64_t columns, const Reader& reader,
                           std::int64_t groups = 1);
    // Some rows of each group of `source`, which are listed in ascending order. The copy is row-major.
    static HostMatrix copy_rows(const Matrix& source, std::span<const int> rows, std::int64_t columns,
                                const Reader& reader, std::int64_t groups = 1);

    [[nodiscard]] Matrix view();
    [[nodiscard]] std::vector<float> row(std::int64_t index, std::int64_t columns);
    // Replaces each floating-point element by its magnitude.
    void drop_signs();

private:
    HostMatrix() = default;

    Matrix layout_;  // without its pointer
    std::vector<std::byte> bytes_;
};

}  // namespace gemmsmith::dispatch
