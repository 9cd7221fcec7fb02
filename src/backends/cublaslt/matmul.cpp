#include "backends/cublaslt/matmul.h"

#include <algorithm>
#include <array>
#include <memory>

#include "core/error.h"
#include "core/memo.h"
#include "core/settings.h"
#include "cuda/cublaslt_library.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/per_device.h"
#include "cuda/workspace.h"
#include "launch/tuning.h"

namespace gemmsmith::cublaslt {
namespace {

using cuda::cublaslt::library;

// The most that an algorithm may ask for. A call takes only what its own algorithm needs, which is often nothing.
constexpr std::uint64_t kMaxWorkspaceBytes = std::uint64_t{32} << 20;
constexpr std::uintptr_t kFullAlignment = 256;
constexpr std::size_t kMaxChoices = 1 << 12;

using Descriptor = std::unique_ptr<void, api::Result (*)(api::Handle)>;

// All that the choice of an algorithm depends on.
struct Key {
    Matmul matmul;
    std::array<std::uint32_t, 4> alignments;  // of a, b, c and d
    bool adds_in_place;
    std::int32_t sm_limit;
    int device;

    bool operator==(const Key&) const = default;
};

struct KeyHash {
    std::size_t operator()(const Key& key) const {
        const Matmul& matmul = key.matmul;
        std::size_t hash = 0;
        for (const std::int64_t value : {matmul.d.rows, matmul.d.columns, matmul.a.rows, matmul.a.leading,
                                         std::int64_t{matmul.batches}, std::int64_t{key.sm_limit}}) {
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

// Fast accumulation of FP8 is off unless it is asked for.
Descriptor describe_operation(const Key& key) {
    const Matmul& matmul = key.matmul;
    const api::ComputeType compute = matmul.a.type == api::kFloat32 ? api::kComputeTf32 : api::kComputeFloat32;
    Descriptor operation =
        created(library().cublasLtMatmulDescCreate, library().cublasLtMatmulDescDestroy, compute, api::kFloat32);
    set(operation, api::kTransposeA, matmul.transposes_a ? api::kTransposed : api::kAsStored);
    set(operation, api::kTransposeB, matmul.transposes_b ? api::kTransposed : api::kAsStored);
    set(operation, api::kSmCountTarget, key.sm_limit);
    if (matmul.a.type == api::kE2M1) {
        set(operation, api::kScaleModeOfA, api::kScaleEach16InE4M3);
        set(operation, api::kScaleModeOfB, api::kScaleEach16InE4M3);
    }
    return operation;
}

Descriptor describe_preference(const Key& key) {
    Descriptor preference =
        created(library().cublasLtMatmulPreferenceCreate, library().cublasLtMatmulPreferenceDestroy);
    set(preference, api::kMaxWorkspaceBytes, kMaxWorkspaceBytes);
    // The other schemes round partial sums to d's type.
    set(preference, api::kReductionSchemes, api::kReduceInComputeType);
    set(preference, api::kAlignmentOfA, key.alignments[0]);
    set(preference, api::kAlignmentOfB, key.alignments[1]);
    set(preference, api::kAlignmentOfC, key.alignments[2]);
    set(preference, api::kAlignmentOfD, key.alignments[3]);
    return preference;
}

void point_at_scales(const Choice& choice, const Values& values) {
    if (values.a_scales != nullptr) {
        set(choice.operation, api::kScalesOfA, values.a_scales);
        set(choice.operation, api::kScalesOfB, values.b_scales);
    }
}

// To work in place, cuBLASLt wants one descriptor for both.
api::Handle layout_of_c(const Choice& choice, const Key& key) {
    return key.adds_in_place ? choice.d.get() : choice.c.get();
}

// Null for a GEMM that cuBLASLt rejects, of which nothing is kept.
const Choice* choice_for(const Key& key, const Values& values, api::Handle handle) {
    // Each thread has its own, so a warm call takes no lock, and may point its operation at the call's scales.
    thread_local Memo<Key, Choice, KeyHash, kMaxChoices> choices;
    if (const Choice* found = choices.find(key)) [[likely]] {
        point_at_scales(*found, values);
        return found;
    }
    const Matmul& matmul = key.matmul;
    Choice choice{.operation = describe_operation(key),
                  .a = describe_layout(matmul.a, matmul.batches),
                  .b = describe_layout(matmul.b, matmul.batches),
                  .c = describe_layout(matmul.c, matmul.batches),
                  .d = describe_layout(matmul.d, matmul.batches)};
    point_at_scales(choice, values);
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

}  // namespace

bool multiply(const Matmul& matmul, const Values& values, int device, const CallContext& context) {
    const Key key{
        .matmul = matmul,
        .alignments = {alignment_of(values.a), alignment_of(values.b), alignment_of(values.c), alignment_of(values.d)},
        .adds_in_place = values.c == values.d,
        .sm_limit = std::min<int>(settings.sm_limit, cuda::describe(device).sms),
        .device = device};
    const cuda::RelaxedCapture
        relaxed;  // cuBLASLt allocates as it starts, and loads each kernel when it first needs it
    api::Handle handle = handles.get(device, [&] { return create_handle(device); });
    const Choice* choice = choice_for(key, values, handle);
    if (choice == nullptr || launch::launches_nothing()) [[unlikely]] {
        return choice != nullptr;
    }
    // A workspace of its own keeps the call apart from those on other streams, and from the replays of a graph.
    const std::size_t workspace_bytes = choice->heuristic.workspace_bytes;
    const cuda::Workspace workspace(workspace_bytes, device, context);
    const api::Result result = library().cublasLtMatmul(
        handle, choice->operation.get(), &values.alpha, values.a, choice->a.get(), values.b, choice->b.get(),
        &values.beta, values.c, layout_of_c(*choice, key), values.d, choice->d.get(), &choice->heuristic.algorithm,
        workspace.data(), workspace_bytes, context.stream);
    if (is_rejection(result)) {
        return false;
    }
    check(result, "queue the product");
    counters.launches.fetch_add(1, std::memory_order_relaxed);
    return true;
}

}  // namespace gemmsmith::cublaslt
