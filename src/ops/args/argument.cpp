#include "ops/args/argument.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ostream>
#include <string>

#include "ops/args/overlap.h"

namespace gemmsmith::ops {
namespace {

// "bfloat16, float16 or float32"
std::string alternatives(std::initializer_list<DType> dtypes) {
    std::string text;
    for (const DType& dtype : dtypes) {
        const char* separator = &dtype + 1 == dtypes.end() ? " or " : ", ";
        text += concat(text.empty() ? "" : separator, dtype);
    }
    return text;
}

}  // namespace

void require_absent(const char* call, const char* name, bool given) {
    if (given) {
        refuse(call, name, " was given, but this call takes none. Leave it out.");
    }
}

void require_not_negative(const char* call, const char* name, std::int64_t value, const char* fix) {
    if (value < 0) {
        refuse(call, name, " is ", value, ", but may not be negative.", fix);
    }
}

int checked_int(const char* call, const char* name, std::int64_t value, std::int64_t least, std::int64_t most,
                const char* fix) {
    if (value < least || value > most) {
        refuse(call, name, " is ", value, ", but must be from ", least, " to ", most, ".", fix);
    }
    return static_cast<int>(value);
}

float checked_factor(const char* call, const char* name, double value) {
    if (std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
        refuse(call, name, " is ", value, ", but must be finite as a float32.");
    }
    return static_cast<float>(value);
}

std::string printable(std::string_view text) {
    constexpr std::size_t kLongest = 64;
    std::string line(text.substr(0, kLongest));
    std::ranges::replace_if(
        line, [](char character) { return character >= '\t' && character <= '\r'; }, ' ');
    std::ranges::replace_if(
        line, [](char character) { return character < ' ' || character > '~'; }, '?');
    return text.size() > kLongest ? line + " (and more)" : line;
}

std::ostream& operator<<(std::ostream& out, Name name) {
    return out << name.base << name.suffix;
}

std::ostream& operator<<(std::ostream& out, List list) {
    out << '[';
    const char* separator = "";
    for (const std::int64_t value : list.values) {
        out << separator << value;
        separator = ", ";
    }
    return out << ']';
}

Argument Argument::scales(const std::optional<Tensor>& given) const {
    if (!given) {
        refuse(call_, name_, " has no scales. Pass the FP8 data together with its float32 scales.");
    }
    Argument scales(call_, name_.base, *given, transposed_);
    scales.name_.suffix = "'s scale tensor";
    return scales;
}

Shape Argument::shape_for(std::int64_t groups, std::int64_t rows, std::int64_t columns) const {
    Shape wanted{.sizes = {groups}, .rank = tensor_.rank};
    wanted.sizes[row_dimension()] = rows;
    wanted.sizes[column_dimension()] = columns;
    return wanted;
}

void Argument::require_rank(int rank, const char* form, std::int64_t largest_size) const {
    if (tensor_.rank < 0 || tensor_.rank > Tensor::kMaxRank) {
        refuse(call_, name_, " has ", tensor_.rank, " dimensions, but must be ", form, ".");
    }
    if (tensor_.rank != rank) {
        refuse(call_, name_, " has shape ", shape(), ", but must be ", rank, "-D: ", form,
               ". Pass a tensor of that form.");
    }
    for (const std::int64_t size : shape().values) {
        if (size < 0) {
            refuse(call_, name_, " has shape ", shape(), ", but no size may be negative.");
        }
        if (size > largest_size) {
            refuse(call_, name_, " has shape ", shape(), ", but the largest size is ", largest_size,
                   ". Split the call into smaller ones.");
        }
    }
}

void Argument::require_dtype(std::initializer_list<DType> allowed, const char* fix) const {
    if (std::find(allowed.begin(), allowed.end(), tensor_.dtype) == allowed.end()) {
        refuse(call_, name_, " has dtype ", tensor_.dtype, ", but must be ", alternatives(allowed), ". ", fix);
    }
}

void Argument::require_device_of(const Argument& other) const {
    if (tensor_.device != other.tensor_.device) {
        refuse(call_, name_, " is on ", tensor_.device, ", but ", other.name_, " is on ", other.tensor_.device,
               ". Move every tensor to one device.");
    }
}

void Argument::require(int rank, const char* form, std::initializer_list<DType> dtypes, const Argument& neighbour,
                       const char* fix) const {
    require_rank(rank, form);
    require_dtype(dtypes, fix);
    require_device_of(neighbour);
}

void Argument::require_shape(List needed, const Argument& source, const char* fix) const {
    if (!has_shape(needed)) {
        refuse(call_, name_, " has shape ", shape(), ", but ", source.name_, " is ", source.shape(), ", which needs ",
               needed, ". ", fix);
    }
}

void Argument::require_addressable() const {
    if (tensor_.data == nullptr) {
        refuse(call_, name_, " has shape ", shape(), ", but its data pointer is null. Pass a tensor that has memory.");
    }
    const int alignment = bytes_of(tensor_.dtype);
    if ((reinterpret_cast<std::uintptr_t>(tensor_.data) & (alignment - 1)) != 0) {
        refuse(call_, name_, " starts at ", tensor_.data, ", but ", tensor_.dtype,
               " needs an address that is a multiple of ", alignment, ". Pass an aligned copy.");
    }
    for (int dimension = 0; dimension < tensor_.rank; ++dimension) {
        if (tensor_.shape[dimension] > 1 && tensor_.strides[dimension] < 0) {
            refuse(call_, name_, " has strides ", strides(), ", but none may be negative. Pass a contiguous copy.");
        }
    }
    if (span_bytes(tensor_) > kMaxSpanBytes) {
        refuse(call_, name_, " has shape ", shape(), " and strides ", strides(), ", which reach over more than ",
               kMaxSpanBytes, " bytes. Check the strides: they count elements.");
    }
}

void Argument::require_contiguous_rows() const {
    if (columns() > 1 && tensor_.strides[tensor_.rank - 1] != 1) {
        refuse(call_, name_, " has strides ", strides(), ", but its last stride must be 1. Pass a ",
               tensor_.rank == 1 ? "contiguous" : "row-major", " tensor.");
    }
}

void Argument::require_writable() const {
    require_addressable();
    // Each dimension must step over all that the dimensions with smaller strides cover.
    for (int outer = 0; outer < tensor_.rank; ++outer) {
        if (tensor_.shape[outer] == 1) {
            continue;
        }
        std::int64_t covered = 1;
        for (int inner = 0; inner < tensor_.rank; ++inner) {
            if (inner != outer && tensor_.strides[inner] <= tensor_.strides[outer]) {
                covered += (tensor_.shape[inner] - 1) * tensor_.strides[inner];
            }
        }
        if (tensor_.strides[outer] < covered) {
            refuse(call_, name_, " has shape ", shape(), " and strides ", strides(),
                   ", so it overlaps itself. Pass a tensor with memory of its own for every element.");
        }
    }
}

Matrix Argument::matrix() const {
    return {.data = tensor_.data,
            .dtype = pairs_ == Pairs::kNone ? tensor_.dtype : DType::kE2M1,
            .row_stride = stored_rows() > 1 ? tensor_.strides[row_dimension()] : stored_columns(),
            .column_stride = stored_columns() > 1 ? tensor_.strides[column_dimension()] : 1,
            .group_stride = groups() > 1 ? tensor_.strides[0] : 0};
}

Matrix Outputs::add(const Argument& output) {
    if (!output.has_elements()) {
        return {};
    }
    output.require_writable();
    for (const auto& earlier : std::span(outputs_).first(count_)) {
        if (overlap(earlier->tensor(), output.tensor())) {
            refuse(output.call(), earlier->name(), " (at ", earlier->tensor().data, ") overlaps ", output.name(),
                   " (at ", output.tensor().data, "). Give each output memory of its own.");
        }
    }
    return outputs_.at(count_++).emplace(output).matrix();
}

Matrix Outputs::input(const Argument& input) const {
    if (!input.has_elements()) {
        return {};
    }
    input.require_addressable();
    for (const auto& output : std::span(outputs_).first(count_)) {
        if (overlap(output->tensor(), input.tensor())) {
            refuse(input.call(), output->name(), " (at ", output->tensor().data, ") overlaps ", input.name(), " (at ",
                   input.tensor().data, "), which is still being read while ", output->name(), " is written. Give ",
                   output->name(), " memory of its own.");
        }
    }
    return input.matrix();
}

}  // namespace gemmsmith::ops
