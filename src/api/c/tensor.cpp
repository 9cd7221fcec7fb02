#include "gemmsmith/gemmsmith.h"

gemmsmith_tensor gemmsmith_matrix(const void* data, gemmsmith_dtype dtype, gemmsmith_device device, int64_t rows,
                                  int64_t columns) {
    return {.data = const_cast<void*>(data),
            .dtype = dtype,
            .device = device,
            .rank = 2,
            .shape = {rows, columns},
            .strides = {columns, 1}};
}

gemmsmith_tensor gemmsmith_matrices(const void* data, gemmsmith_dtype dtype, gemmsmith_device device, int64_t groups,
                                    int64_t rows, int64_t columns) {
    // Unsigned, since sizes so large that this wraps are only refused by the call that gets them.
    const auto group_stride = static_cast<int64_t>(static_cast<uint64_t>(rows) * static_cast<uint64_t>(columns));
    return {.data = const_cast<void*>(data),
            .dtype = dtype,
            .device = device,
            .rank = 3,
            .shape = {groups, rows, columns},
            .strides = {group_stride, columns, 1}};
}

gemmsmith_tensor gemmsmith_vector(const void* data, gemmsmith_dtype dtype, gemmsmith_device device, int64_t length) {
    return {.data = const_cast<void*>(data),
            .dtype = dtype,
            .device = device,
            .rank = 1,
            .shape = {length},
            .strides = {1}};
}
