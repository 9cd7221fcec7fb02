// cuBLASLt's matrices are column-major, so it sees our d transposed. We ask it for b * transpose(a): its "a" is our b.
#include "backends/cublaslt/cublaslt.h"

#include <algorithm>
#include <array>
#include <memory>

#include "core/memo.h"
#include "core/problems/nvfp4.h"
#include "cuda/cublaslt_library.h"
#include "cuda/driver.h"
#include "cuda/per_device.h"
#include "cuda/stream.h"
#include "cuda/workspace.h"
#include "launch/launch.h"

namespace gemmsmith::cublaslt {
namespace {

namespace api = cuda::cublaslt::api;
using cuda::cublaslt::library;

// The most that an algorithm may ask for. A call takes only what its own algorithm needs, which is often nothing.
constexpr std::uint64_t kMaxWorkspaceBytes = std::uint64_t{32} << 20;
constexpr std::uintptr_t kFullAlignment = 256;
constexpr std::size_t kMaxChoices = 1 << 12;

using Descriptor = std::unique_ptr<void, api::Result (*)(api::Handle)>;

// A column-major matrix as it is stored. Strides count elements.
struct Layout {
    api::DataType type = api::kFloat32;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    std::int64_t leading = 0;  // from one column to the next
    std::int64_t batch_stride = 0;

    bool operator==(const Layout&) const = default;
};

// All that the choice of an algorithm depends on, in cuBLASLt's terms.
struct Key {
    Layout a;
    Layout b;
    Layout c;
    Layout d;
    bool transposes_a;
    bool transposes_b;
    std::int32_t batches;
    std::array<std::uint32_t, 4> alignments;  // of a, b, c and d
    bool adds_in_place;
    std::int32_t sm_limit;
    int device;

    bool operator==(const Key&) const = default;
};

struct KeyHash {
    std::size_t operator()(const Key& key) const {
        std::size_t hash = 0;
        for (const std::int64_t value : {key.d.rows, key.d.columns, key.a.rows, key.a.leading,
                                         std::int64_t{key.batches}, std::int64_t{key.sm_limit}}) {
            hash = hash * 1000003 + static_cast<std::size_t>(value);
        }
        return hash;
    }
};

struct Choice {
    Descriptor operation;
    Descriptor a;
    Descriptor b;
    Descriptor c;
    Descriptor d;
    api::Heuristic heuristic{};
};

constinit cuda::PerDevice<api::Handle> handles;

// `action` completes "could not ...".
void check(api::Result result, const char* action) {
    if (result != api::kSuccess) [[unlikely]] {
        const ErrorKind kind = result == api::kAllocationFailed ? ErrorKind::kOutOfMemory : ErrorKind::kInternal;
        fail(kind, "cuBLASLt could not ", action, ": ", library().cublasLtGetStatusName(result),
             ". Set CUBLASLT_LOG_LEVEL=1 to have it say why.");
    }
}

bool is_rejection(api::Result result) {
    return result == api::kNotSupported || result == api::kInvalidValue || result == api::kArchitectureMismatch;
}

template <typename Create, typename... Arguments>
Descriptor created(Create* create, api::Result (*destroy)(api::Handle), Arguments... arguments) {
    api::Handle handle = nullptr;
    check(create(&handle, arguments...), "create a descriptor");
    return {handle, destroy};
}

template <typename Value>
void set(const Descriptor& layout, api::LayoutAttribute attribute, Value value) {
    check(library().cublasLtMatrixLayoutSetAttribute(layout.get(), attribute, &value, sizeof(value)),
          "describe a matrix");
}

template <typename Value>
void set(const Descriptor& operation, api::OperationAttribute attribute, Value value) {
    check(library().cublasLtMatmulDescSetAttribute(operation.get(), attribute, static_cast<const void*>(&value),
                                                   sizeof(value)),
          "describe the product");
}

template <typename Value>
void set(const Descriptor& preference, api::PreferenceAttribute attribute, Value value) {
    check(library().cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(value)),
          "set up its search");
}

Descriptor describe_layout(const Layout& layout, std::int32_t batches) {
    Descriptor descriptor = created(library().cublasLtMatrixLayoutCreate, library().cublasLtMatrixLayoutDestroy,
                                    layout.type, layout.rows, layout.columns, layout.leading);
    if (batches > 1) {
        set(descriptor, api::kBatchCount, batches);
        set(descriptor, api::kBatchStride, layout.batch_stride);
    }
    return descriptor;
}

// FP32 operands are multiplied as TF32. Accumulation is in FP32: FP8's fast accumulation is off by default.
Descriptor describe_operation(const Key& key) {
    const api::ComputeType compute = key.a.type == api::kFloat32 ? api::kComputeTf32 : api::kComputeFloat32;
    Descriptor operation =
        created(library().cublasLtMatmulDescCreate, library().cublasLtMatmulDescDestroy, compute, api::kFloat32);
    set(operation, api::kTransposeA, key.transposes_a ? api::kTransposed : api::kAsStored);
    set(operation, api::kTransposeB, key.transposes_b ? api::kTransposed : api::kAsStored);
    set(operation, api::kSmCountTarget, key.sm_limit);
    if (key.a.type == api::kE2M1) {
        set(operation, api::kScaleModeOfA, api::kScaleEach16InE4M3);
        set(operation, api::kScaleModeOfB, api::kScaleEach16InE4M3);
    }
    return operation;
}

Descriptor describe_preference(const Key& key) {
    Descriptor preference =
        created(library().cublasLtMatmulPreferenceCreate, library().cublasLtMatmulPreferenceDestroy);
    set(preference, api::kMaxWorkspaceBytes, kMaxWorkspaceBytes);
    // The other split-K schemes round partial sums to d's type.
    set(preference, api::kReductionSchemes, api::kReduceInComputeType);
    set(preference, api::kAlignmentOfA, key.alignments[0]);
    set(preference, api::kAlignmentOfB, key.alignments[1]);
    set(preference, api::kAlignmentOfC, key.alignments[2]);
    set(preference, api::kAlignmentOfD, key.alignments[3]);
    return preference;
}

void point_at_scales(const Choice& choice, const GemmProblem& problem) {
    if (problem.a.values.dtype == DType::kE2M1) {
        set(choice.operation, api::kScalesOfA, problem.b.scales.data);
        set(choice.operation, api::kScalesOfB, problem.a.scales.data);
    }
}

// To work in place, cuBLASLt wants one descriptor for both.
api::Handle layout_of_c(const Choice& choice, const Key& key) {
    return key.adds_in_place ? choice.d.get() : choice.c.get();
}

// Null for a GEMM that cuBLASLt rejects, of which nothing is kept.
const Choice* choice_for(const Key& key, const GemmProblem& problem, api::Handle handle) {
    // Each thread has its own, so a warm call takes no lock, and may point its operation at the call's scales.
    thread_local Memo<Key, Choice, KeyHash, kMaxChoices> choices;
    if (const Choice* found = choices.find(key)) [[likely]] {
        point_at_scales(*found, problem);
        return found;
    }
    Choice choice{.operation = describe_operation(key),
                  .a = describe_layout(key.a, key.batches),
                  .b = describe_layout(key.b, key.batches),
                  .c = describe_layout(key.c, key.batches),
                  .d = describe_layout(key.d, key.batches)};
    point_at_scales(choice, problem);
    const Descriptor preference = describe_preference(key);
    int count = 0;
    const api::Result result = library().cublasLtMatmulAlgoGetHeuristic(
        handle, choice.operation.get(), choice.a.get(), choice.b.get(), layout_of_c(choice, key), choice.d.get(),
        preference.get(), 1, &choice.heuristic, &count);
    if (is_rejection(result) || (result == api::kSuccess && count == 0)) {
        return nullptr;
    }
    check(result, "choose an algorithm");
    return &choices.keep(key, std::move(choice));
}

std::uint32_t alignment_of(const void* data) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data) | kFullAlignment;
    return static_cast<std::uint32_t>(address & -address);
}

api::Handle create_handle(int device) {
    const cuda::PrimaryScope primary(device);
    api::Handle handle = nullptr;
    check(library().cublasLtCreate(&handle), "start");
    return handle;
}

api::DataType type_of(DType dtype) {
    switch (dtype) {
        case DType::kE4M3:
            return api::kE4M3;
        case DType::kE5M2:
            return api::kE5M2;
        case DType::kBF16:
            return api::kBfloat16;
        case DType::kFP16:
            return api::kFloat16;
        case DType::kE2M1:
            return api::kE2M1;
        default:
            return api::kFloat32;
    }
}

Matrix transposed(Matrix matrix) {
    std::swap(matrix.row_stride, matrix.column_stride);
    return matrix;
}

bool is_row_major(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
    return (columns == 1 || matrix.column_stride == 1) && (rows == 1 || matrix.row_stride >= columns);
}

// Each row of a row-major matrix is one of cuBLASLt's columns.
Layout layout_of(const Matrix& row_major, std::int64_t rows, std::int64_t columns) {
    return {.type = type_of(row_major.dtype),
            .rows = columns,
            .columns = rows,
            .leading = rows == 1 ? columns : row_major.row_stride,
            .batch_stride = row_major.group_stride};
}

Layout operand_layout(const Matrix& operand, std::int64_t rows, std::int64_t k) {
    return is_row_major(operand, rows, k) ? layout_of(operand, rows, k) : layout_of(transposed(operand), k, rows);
}

// Returns false if cuBLASLt has no algorithm for the problem. It works during graph capture.
bool try_matmul(const GemmProblem& problem, const CallContext& context) {
    const Matrix& a = problem.b.values;
    const Matrix& b = problem.a.values;
    const Matrix& c = problem.epilogue.c.data != nullptr ? problem.epilogue.c : problem.d;
    const Matrix& d = problem.d;
    const int device = problem.device.ordinal;
    const Key key{
        .a = operand_layout(a, problem.n, problem.k),
        .b = operand_layout(b, problem.m, problem.k),
        .c = layout_of(c, problem.m, problem.n),
        .d = layout_of(d, problem.m, problem.n),
        .transposes_a = is_row_major(a, problem.n, problem.k),
        .transposes_b = !is_row_major(b, problem.m, problem.k),
        .batches = static_cast<std::int32_t>(problem.groups.count),
        .alignments = {alignment_of(a.data), alignment_of(b.data), alignment_of(c.data), alignment_of(d.data)},
        .adds_in_place = c.data == d.data,
        .sm_limit = std::min<int>(settings.sm_limit, cuda::describe(device).sms),
        .device = device};
    // cuBLASLt allocates as it starts, and loads each kernel when it first needs it.
    const cuda::RelaxedCapture relaxed;
    api::Handle handle = handles.get(device, [&] { return create_handle(device); });
    const Choice* choice = choice_for(key, problem, handle);
    if (choice == nullptr || launch::launches_nothing()) [[unlikely]] {
        return choice != nullptr;
    }
    // A workspace of its own keeps the call apart from those on other streams, and from the replays of a graph.
    const std::size_t workspace_bytes = choice->heuristic.workspace_bytes;
    const cuda::Workspace workspace(workspace_bytes, device, context);
    const float beta = problem.epilogue.c.data != nullptr ? problem.epilogue.beta : 0;
    const api::Result result = library().cublasLtMatmul(
        handle, choice->operation.get(), &problem.epilogue.alpha, a.data, choice->a.get(), b.data, choice->b.get(),
        &beta, c.data, layout_of_c(*choice, key), d.data, choice->d.get(), &choice->heuristic.algorithm,
        workspace.data(), workspace_bytes, context.stream);
    if (is_rejection(result)) {
        return false;
    }
    check(result, "queue the product");
    counters.launches.fetch_add(1, std::memory_order_relaxed);
    return true;
}

[[noreturn]] void report_rejection(const GemmProblem& problem, const std::string& operands, const char* rules) {
    fail(ErrorKind::kInvalidArgument, "cuBLASLt has no algorithm on ", problem.device, " for ", operands, " and d in ",
         problem.d.dtype, ", with M = ", problem.m, ", N = ", problem.n, ", K = ", problem.k, " and these strides. ",
         rules);
}

void multiply(const GemmProblem& problem, const CallContext& context) {
    if (try_matmul(problem, context)) [[likely]] {
        return;
    }
    const DType a = problem.a.values.dtype;
    report_rejection(problem, concat("a in ", a, ", b in ", problem.b.values.dtype),
                     is_fp8(a) ? "Pass operands that are contiguous along K and not both float8_e5m2, align every row "
                                 "to 16 bytes, and use a GPU of capability 8.9 or later."
                               : "Pass a d in the operands' dtype or in float32.");
}

// cuBLASLt does not promise to take K = 0. A column of zeros gives the same d, with c and beta applied as usual.
void multiply_zeros(GemmProblem problem, const CallContext& context) {
    if (launch::launches_nothing()) {
        return;
    }
    const auto bytes = static_cast<std::size_t>(std::max(problem.m, problem.n) * bytes_of(problem.d.dtype));
    const cuda::Workspace zeros(bytes, problem.device.ordinal, context);
    cuda::clear(zeros.data(), bytes, context.stream);
    problem.k = 1;
    problem.a.values = {.data = zeros.data(), .dtype = problem.d.dtype, .row_stride = 1, .column_stride = 1};
    problem.b.values = problem.a.values;
    multiply(problem, context);
}

void require_fp4_cores(Device device) {
    const Gpu& gpu = cuda::describe(device.ordinal);
    if (gpu.major < 10) {
        fail(ErrorKind::kUnavailable, device, " has compute capability ", gpu.major, '.', gpu.minor,
             ", but NVFP4 needs 10.0 or later. Use a Blackwell GPU, or tensors on the CPU.");
    }
}

void multiply_nvfp4(GemmProblem problem, const CallContext& context) {
    for (Operand* operand : {&problem.a, &problem.b}) {
        if (reinterpret_cast<std::uintptr_t>(operand->scales.data) % 16 != 0) {
            fail(ErrorKind::kInvalidArgument, operand == &problem.a ? "a" : "b", "'s scales start at ",
                 operand->scales.data,
                 ", but cuBLASLt needs an address that is a multiple of 16. Pass an aligned copy.");
        }
        // cuBLASLt's strides count FP4 values, not bytes.
        operand->values = {
            .data = operand->values.data, .dtype = DType::kE2M1, .row_stride = problem.k, .column_stride = 1};
    }
    if (!try_matmul(problem, context)) {
        report_rejection(problem, "a and b in NVFP4", "Align every row of a, b, c and d to 16 bytes.");
    }
}

}  // namespace

bool can_address(const Matrix& operand, std::int64_t rows, std::int64_t k) {
    return is_row_major(operand, rows, k) || is_row_major(transposed(operand), k, rows);
}

void run(const GemmProblem& problem, const CallContext& context) {
    launch::on_gpu(problem.call, problem.device.ordinal, context.stream, [&](const launch::GpuCall& /*call*/) {
        const bool is_nvfp4 = problem.a.format == kNvfp4;
        if (is_nvfp4) {
            require_fp4_cores(problem.device);
        }
        if (problem.k == 0) {
            multiply_zeros(problem, context);
        } else if (is_nvfp4) {
            multiply_nvfp4(problem, context);
        } else {
            multiply(problem, context);
        }
    });
}

}  // namespace gemmsmith::cublaslt
