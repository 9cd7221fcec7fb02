#include "dispatch/verify/host_copy.h"

#include <bit>
#include <cstring>

#include "backends/cpu/matrix_io.h"
#include "backends/cpu/subproblems.h"
#include "core/error.h"
#include "cuda/device.h"
#include "cuda/stream.h"

namespace gemmsmith::ops {

bool Reader::can_read() const try {
    if (device_.kind == Device::Kind::kCpu) {
        return true;
    }
    const cuda::DeviceScope scope(device_.ordinal, stream_);
    return !cuda::is_capturing(stream_);
} catch (const Error& error) {
    fail(error.kind(), call_, ": ", error.what());
}

void Reader::read(void* to, const void* from, std::size_t bytes) const try {
    if (device_.kind == Device::Kind::kCpu) {
        std::memcpy(to, from, bytes);
        return;
    }
    const cuda::DeviceScope scope(device_.ordinal, stream_);
    cuda::copy_to_host(to, from, bytes, stream_);
} catch (const Error& error) {
    fail(error.kind(), call_, ": ", error.what());
}

HostMatrix::HostMatrix(DType dtype, std::int64_t rows, std::int64_t columns, std::int64_t groups)
    : layout_{.dtype = dtype, .row_stride = columns, .column_stride = 1, .group_stride = rows * columns},
      bytes_(groups * rows * columns * bytes_of(dtype)) {}

HostMatrix HostMatrix::copy(const Matrix& source, std::int64_t rows, std::int64_t columns, const Reader& reader,
                            std::int64_t groups) {
    HostMatrix result;
    if (source.data != nullptr) {
        result.layout_ = source;
        result.layout_.data = nullptr;
        const std::int64_t elements = (groups - 1) * source.group_stride + (rows - 1) * source.row_stride +
                                      (columns - 1) * source.column_stride + 1;
        result.bytes_.resize(elements * bytes_of(source.dtype));
        reader.read(result.bytes_.data(), source.data, result.bytes_.size());
    }
    return result;
}

HostMatrix HostMatrix::copy_rows(const Matrix& source, std::span<const std::int64_t> rows, std::int64_t columns,
                                 const Reader& reader, std::int64_t groups) {
    if (source.data == nullptr) {
        return {};
    }
    // Rows that interleave each reach over most of the matrix, so one copy serves them all.
    const bool interleaved = groups > 1 || source.row_stride < source.column_stride;
    HostMatrix fetched = interleaved ? copy(source, rows.back() + 1, columns, reader, groups) : HostMatrix();
    HostMatrix result(source.dtype, std::ssize(rows), columns, groups);
    const int element_bytes = bytes_of(source.dtype);
    std::byte* to = result.bytes_.data();
    for (std::int64_t group = 0; group < groups; ++group) {
        for (const std::int64_t row : rows) {
            if (!interleaved) {
                fetched = copy(cpu::shifted(source, 0, row, 0), 1, columns, reader);
            }
            const Matrix from = fetched.view();
            for (std::int64_t column = 0; column < columns; ++column) {
                std::memcpy(to, cpu::shifted(from, group, interleaved ? row : 0, column).data, element_bytes);
                to += element_bytes;
            }
        }
    }
    return result;
}

Matrix HostMatrix::view() {
    Matrix matrix = layout_;
    matrix.data = bytes_.empty() ? nullptr : bytes_.data();
    return matrix;
}

std::vector<float> HostMatrix::row(std::int64_t index, std::int64_t columns) {
    std::vector<float> values(columns);
    cpu::load(view(), {.row = index, .rows = 1, .columns = static_cast<int>(columns)}, values.data(), 0, 1);
    return values;
}

void HostMatrix::drop_signs() {
    static_assert(std::endian::native == std::endian::little, "the sign is the top bit of an element's last byte");
    if (layout_.dtype == DType::kInt32) {  // packed scales have no signs
        return;
    }
    const std::size_t element_bytes = bytes_of(layout_.dtype);
    const auto magnitude = static_cast<std::byte>(layout_.dtype == DType::kE2M1 ? 0x77 : 0x7F);
    for (std::size_t index = element_bytes - 1; index < bytes_.size(); index += element_bytes) {
        bytes_[index] &= magnitude;
    }
}

}  // namespace gemmsmith::ops
