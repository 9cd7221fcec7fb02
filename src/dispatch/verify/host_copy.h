// Copies of a problem's memory on the host, whichever device has it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/problems/gemm.h"

namespace gemmsmith::ops {

// Reads one device's memory as it is after the work queued on one stream. `call` is for messages.
class Reader {
public:
    Reader(const char* call, Device device, void* stream) : call_(call), device_(device), stream_(stream) {}

    // False while the stream is being captured into a graph.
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
    // Packed, and filled with zeros.
    HostMatrix(DType dtype, std::int64_t rows, std::int64_t columns, std::int64_t groups = 1);
    // All of `source`, with its strides.
    static HostMatrix copy(const Matrix& source, std::int64_t rows, std::int64_t columns, const Reader& reader,
                           std::int64_t groups = 1);
    // Some rows of each group of `source`, given in ascending order, packed.
    static HostMatrix copy_rows(const Matrix& source, std::span<const std::int64_t> rows, std::int64_t columns,
                                const Reader& reader, std::int64_t groups = 1);

    [[nodiscard]] Matrix view();
    [[nodiscard]] std::vector<float> row(std::int64_t index, std::int64_t columns);
    void drop_signs();

private:
    HostMatrix() = default;

    Matrix layout_;  // without its pointer
    std::vector<std::byte> bytes_;
};

}  // namespace gemmsmith::ops
