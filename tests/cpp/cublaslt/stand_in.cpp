#include "stand_in.h"

#include <array>
#include <cstring>

#include "cuda/cublaslt_api.h"

using namespace gemmsmith::cuda::cublaslt::api;
using stand_in::cublaslt::Descriptor;
using stand_in::cublaslt::record;

stand_in::cublaslt::Record& stand_in::cublaslt::record() {
    static Record value;
    return value;
}

namespace {

Descriptor& at(Handle handle) {
    return *static_cast<Descriptor*>(handle);
}

Result create(Handle* handle, const Descriptor& descriptor) {
    *handle = new Descriptor(descriptor);
    ++record().live_descriptors;
    return kSuccess;
}

Result destroy(Handle handle) {
    delete &at(handle);
    --record().live_descriptors;
    return kSuccess;
}

Result set(Handle handle, int attribute, const void* value, std::size_t bytes, bool is_wide) {
    if (bytes != (is_wide ? 8 : 4)) {
        return kInvalidValue;
    }
    std::memcpy(&at(handle).attributes[attribute], value, bytes);
    return kSuccess;
}

std::int64_t index_of(Handle layout, std::int64_t batch, std::int64_t row, std::int64_t column, bool transposed) {
    const std::int64_t leading = at(layout).leading;
    return batch * at(layout).attributes[kBatchStride] + (transposed ? row * leading + column : column * leading + row);
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

std::size_t cublasLtGetVersion() {
    return 130002;
}

const char* cublasLtGetStatusName(Result /*status*/) {
    return "CUBLAS_STATUS_OF_A_STAND_IN";
}

Result cublasLtCreate(Handle* handle) {
    static std::array<char, 64> handles;
    static std::size_t count = 0;
    *handle = &handles.at(count++);
    return kSuccess;
}

Result cublasLtMatrixLayoutCreate(Handle* layout, DataType type, std::uint64_t rows, std::uint64_t columns,
                                  std::int64_t leading) {
    return create(layout, {.type = type,
                           .rows = static_cast<std::int64_t>(rows),
                           .columns = static_cast<std::int64_t>(columns),
                           .leading = leading,
                           .attributes = {{kBatchCount, 1}}});
}

Result cublasLtMatmulDescCreate(Handle* operation, ComputeType compute, DataType scale_type) {
    return scale_type == kFloat32 ? create(operation, {.type = compute}) : kInvalidValue;
}

Result cublasLtMatmulPreferenceCreate(Handle* preference) {
    return create(preference, {});
}

Result cublasLtMatrixLayoutSetAttribute(Handle layout, int attribute, const void* value, std::size_t bytes) {
    return set(layout, attribute, value, bytes, attribute == kBatchStride);
}

Result cublasLtMatmulDescSetAttribute(Handle operation, int attribute, const void* value, std::size_t bytes) {
    return set(operation, attribute, value, bytes, attribute == kScalesOfA || attribute == kScalesOfB);
}

Result cublasLtMatmulPreferenceSetAttribute(Handle preference, int attribute, const void* value, std::size_t bytes) {
    return set(preference, attribute, value, bytes, attribute == kMaxWorkspaceBytes);
}

Result cublasLtMatrixLayoutDestroy(Handle layout) {
    return destroy(layout);
}

Result cublasLtMatmulDescDestroy(Handle operation) {
    return destroy(operation);
}

Result cublasLtMatmulPreferenceDestroy(Handle preference) {
    return destroy(preference);
}

Result cublasLtMatmulAlgoGetHeuristic(Handle /*handle*/, Handle operation, Handle a, Handle b, Handle /*c*/, Handle d,
                                      Handle preference, int /*wanted*/, Heuristic* results, int* found) {
    ++record().searches;
    record().preference = at(preference);
    const bool transposes_a = at(operation).attributes[kTransposeA] == kTransposed;
    const bool transposes_b = at(operation).attributes[kTransposeB] == kTransposed;
    const auto [m, a_depth] =
        transposes_a ? std::pair(at(a).columns, at(a).rows) : std::pair(at(a).rows, at(a).columns);
    const auto [b_depth, n] =
        transposes_b ? std::pair(at(b).columns, at(b).rows) : std::pair(at(b).rows, at(b).columns);
    if (m != at(d).rows || n != at(d).columns || a_depth != b_depth || at(a).leading < at(a).rows ||
        at(b).leading < at(b).rows || at(d).leading < at(d).rows) {
        return kInvalidValue;
    }
    if (at(a).type == kBfloat16 && at(d).type == kFloat16) {
        return kNotSupported;
    }
    *results = {.workspace_bytes = stand_in::cublaslt::kWorkspaceBytes};
    *found = 1;
    return kSuccess;
}

Result cublasLtMatmul(Handle handle, Handle operation, const float* alpha, const float* a, Handle a_layout,
                      const float* b, Handle b_layout, const float* beta, const float* c, Handle c_layout, float* d,
                      Handle d_layout, const Algorithm* /*algorithm*/, void* workspace, std::size_t workspace_bytes,
                      Handle stream) {
    record().calls.push_back({handle, at(operation), at(a_layout), workspace, workspace_bytes, stream});
    if (at(a_layout).type != kFloat32) {
        return kSuccess;
    }
    const bool transposes_a = at(operation).attributes[kTransposeA] == kTransposed;
    const bool transposes_b = at(operation).attributes[kTransposeB] == kTransposed;
    const std::int64_t depth = transposes_a ? at(a_layout).rows : at(a_layout).columns;
    for (std::int64_t batch = 0; batch < at(d_layout).attributes[kBatchCount]; ++batch) {
        for (std::int64_t i = 0; i < at(d_layout).rows; ++i) {
            for (std::int64_t j = 0; j < at(d_layout).columns; ++j) {
                float sum = 0;
                for (std::int64_t k = 0; k < depth; ++k) {
                    sum += a[index_of(a_layout, batch, i, k, transposes_a)] *
                           b[index_of(b_layout, batch, k, j, transposes_b)];
                }
                const float addend = *beta == 0 ? 0 : *beta * c[index_of(c_layout, batch, i, j, false)];
                d[index_of(d_layout, batch, i, j, false)] = *alpha * sum + addend;
            }
        }
    }
    return kSuccess;
}
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
