#include "dispatch/verify/host_copy.h"

#include <bit>
#include <cstring>

#include "backends/cpu/matrix_io.h"
#include "cuda/stream.h"
#include "launch/launch.h"
#include "launch/tuning.h"

namespace gemmsmith::dispatch {

bool Reader::can_read() const {
    if (launch::launches_nothing()) {
        return false;
    }
    const auto is_capturing = [&](const launch::GpuCall& /*call*/) { return cuda::is_capturing(stream_); };
    return device_.kind == Device::Kind::kCpu || !launch::on_gpu(call_, device_.ordinal, stream_, is_capturing);
}

void Reader::read(void* to, const void* from, std::size_t bytes) const {
    if (device_.kind == Device::Kind::kCpu) {
        std::memcpy(to, from, bytes);
    } else {
        launch::on_gpu(call_, device_.ordinal, stream_,
                       [&](const launch::GpuCall& /*call*/) { cuda::copy_to_host(to, from, bytes, stream_); });
    }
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

HostMatrix HostMatrix::copy_rows(const Matrix& source, std::span<const int> rows, std::int64_t columns,
                                 const Reader& reader, std::int64_t groups) {
    if (source.data == nullptr) {
        return {};
    }
    // Where rows interleave in memory, each spans most of the matrix, so it is fetched once for all of them.
    const bool interleaved = groups > 1 || source.row_stride < source.column_stride;
    HostMatrix fetched = interleaved ? copy(source, rows.back() + 1, columns, reader, groups) : HostMatrix();
    HostMatrix result(source.dtype, std::ssize(rows), columns, groups);
    const int element_bytes = bytes_of(source.dtype);
    std::byte* to = result.bytes_.data();
    for (std::int64_t group = 0; group < groups; ++group) {
        for (const int row : rows) {
            if (!interleaved) {
                fetched = copy(shifted(source, 0, row, 0), 1, columns, reader);
            }
            const Matrix from = fetched.view();
            for (std::int64_t column = 0; column < columns; ++column) {
                std::memcpy(to, shifted(from, group, interleaved ? row : 0, column).data, element_bytes);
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
    if (layout_.dtype == DType::kInt32 || layout_.dtype == DType::kUE8M0 || layout_.dtype == DType::kUInt8) {
        return;  // UE8M0 scales have no sign
    }
    const std::size_t element_bytes = bytes_of(layout_.dtype);
    const auto magnitude = static_cast<std::byte>(layout_.dtype == DType::kE2M1 ? 0x77 : 0x7F);
    for (std::size_t index = element_bytes - 1; index < bytes_.size(); index += element_bytes) {
        bytes_[index] &= magnitude;
    }
}

}  // namespace gemmsmith::dispatch
