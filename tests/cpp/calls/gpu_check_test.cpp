// GEMMSMITH_CHECK on GPU problems, against the stand-in driver, whose device memory is host memory.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "backends/cpu/float_formats.h"
#include "backends/cpu/gemm.h"
#include "core/error.h"
#include "core/view_of.h"
#include "dispatch/moe.h"
#include "dispatch/verify/checked_run.h"
#include "kernels/common/quantizing.h"
#include "launch/tuning.h"
#include "tests/cpp/calls/grouped_case.h"
#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

void run_on_second_gpu(const GroupedCase& random_case, void* stream, const dispatch::Runner<GemmProblem>& backend) {
    GemmProblem problem = random_case.describe();
    problem.device = {.kind = Device::Kind::kCuda, .ordinal = 1};
    dispatch::run_checked(problem, {.stream = stream}, {}, CheckLevel::kResults, backend);
}

ISOLATED_TEST(GpuCheck, ReadsThroughTheDriver) {
    void* stream = stand_in::create_stream(1);
    const GroupedCase random_case(Grouping::kRowIndices, 0);
    expect_error(ErrorKind::kInternal, {"test_gemm: ", "nan in d at row"}, [&] {
        run_on_second_gpu(random_case, stream, [](const GemmProblem& /*problem*/, const CallContext& /*context*/) {});
    });
    run_on_second_gpu(random_case, stream,
                      [](const GemmProblem& problem, const CallContext& /*context*/) { cpu::run_gemm(problem); });
    EXPECT_GT(stand_in::record().calls["cuStreamSynchronize"], 0);
    EXPECT_EQ(stand_in::thread_device(), -1);
}

ISOLATED_TEST(GpuCheck, StandsAsideDuringCapture) {
    void* stream = stand_in::create_stream(1);
    GroupedCase random_case(Grouping::kMasked, 0);
    random_case.layout[0] = -5;
    int launches = 0;
    const auto run = [&] {
        run_on_second_gpu(random_case, stream,
                          [&](const GemmProblem& /*problem*/, const CallContext& /*context*/) { ++launches; });
    };
    stand_in::begin_capture(stream);
    run();
    EXPECT_TRUE(stand_in::end_capture(stream));
    expect_error(ErrorKind::kInvalidArgument, {"masked_m[0] is -5"}, run);
    EXPECT_EQ(launches, 1);
}

// Two experts' gate and up GEMM with the SwiGLU epilogue, on a GPU.
struct GatedGemm {
    static constexpr int kRows = 9;
    static constexpr int kColumns = 256;  // of d
    static constexpr int kK = 256;
    static constexpr int kN = 2 * kColumns;

    GatedGemm() {
        std::mt19937 random(1);
        std::normal_distribution<float> normal;
        for (std::vector<u8>* codes : {&a, &b}) {
            std::ranges::generate(*codes, [&] { return round_to_e4m3(normal(random)); });
        }
        for (std::vector<float>* factors : {&a_scales, &b_scales, &weights}) {
            std::ranges::generate(*factors, [&] { return std::exp2(normal(random)) / 4; });
        }
    }

    GemmProblem describe(bool interleaved = false, float clamp = INFINITY, bool ue8m0 = false) {
        return {
            .call = "moe",
            .device = {.kind = Device::Kind::kCuda},
            .m = kRows,
            .n = kN,
            .k = kK,
            .a = {{a.data(), DType::kE4M3, kK, 1}, {a_scales.data(), DType::kFP32, 2, 1}, kFp8Rows},
            .b = {{b.data(), DType::kE4M3, kK, 1, i64{kN} * kK}, {b_scales.data(), DType::kFP32, 2, 1, 8}, kFp8Blocks},
            .d = {d.data(), DType::kE4M3, kColumns, 1},
            .epilogue =
                {.swiglu =
                     Swiglu{{d_scales.data(), DType::kFP32, 1, kRows}, weights.data(), {clamp}, interleaved, ue8m0}},
            .groups = {.kind = Grouping::kRowEnds, .count = 2, .layout = ends.data()}};
    }

    // Reorders each expert's rows so that runs of 8 gate rows alternate with 8 up rows.
    void interleave() {
        const std::vector<u8> plain = b;
        for (i64 row = 0; row < i64{2} * kN; ++row) {
            const i64 within = row % kN;
            const i64 source = row - within + within / 8 % 2 * kColumns + within / 16 * 8 + within % 8;
            std::copy_n(&plain[source * kK], kK, &b[row * kK]);
        }
    }

    std::array<std::int32_t, 2> ends = {4, kRows};
    std::vector<u8> a = std::vector<u8>(std::size_t{kRows} * kK);
    std::vector<u8> b = std::vector<u8>(std::size_t{2} * kN * kK);
    std::vector<u8> d = std::vector<u8>(std::size_t{kRows} * kColumns);
    std::vector<float> a_scales = std::vector<float>(std::size_t{kRows} * 2);
    std::vector<float> b_scales = std::vector<float>(16);
    std::vector<float> d_scales = a_scales;
    std::vector<float> weights = std::vector<float>(kRows);
};

// Checks a backend whose faults are what `before` does to the problem, and what `after` does to the result.
void check_gated(
    const GemmProblem& problem, const std::function<void(GemmProblem&)>& before,
    const std::function<void()>& after = [] {}, CheckLevel level = CheckLevel::kResults) {
    dispatch::run_checked(problem, {.stream = stand_in::create_stream(0)}, {}, level,
                          [&](GemmProblem given, const CallContext& /*context*/) {
                              before(given);
                              cpu::run_gemm(given);
                              after();
                          });
}

void unchanged(GemmProblem& /*problem*/) {}

ISOLATED_TEST(GpuCheck, PassesARightGatedResultInEitherRowOrder) {
    for (const float clamp : {INFINITY, 0.7F}) {
        for (const bool ue8m0 : {false, true}) {
            GatedGemm plain;
            check_gated(plain.describe(false, clamp, ue8m0), unchanged);
            GatedGemm interleaved;
            interleaved.interleave();
            check_gated(interleaved.describe(true, clamp, ue8m0), unchanged);
            EXPECT_TRUE(plain.d == interleaved.d && plain.d_scales == interleaved.d_scales);
        }
    }
}

ISOLATED_TEST(GpuCheck, TellsTheGateFunctionsApartWithNoGroupsOrRowWeights) {
    GatedGemm gemm;
    GemmProblem problem = gemm.describe();
    problem.groups = {};
    problem.epilogue.swiglu->row_weights = nullptr;
    for (const GateKind kind : {GateKind::kSwiglu, GateKind::kGeglu, GateKind::kGegluTanh, GateKind::kSitu}) {
        problem.epilogue.swiglu->function = {.clamp = INFINITY, .alpha = 1.702F, .beta = 1, .kind = kind};
        check_gated(problem, unchanged);
        expect_error(ErrorKind::kInternal, {"GEMMSMITH_CHECK=2 found"}, [&] {
            check_gated(problem, [](GemmProblem& given) { given.epilogue.swiglu->function = {.clamp = INFINITY}; });
        });
    }
}

ISOLATED_TEST(GpuCheck, NamesAWrongGatedResult) {
    GatedGemm gemm;
    const GemmProblem problem = gemm.describe(false, 0.7F);
    const auto expect_mismatch = [&](const char* place, const auto& before, const auto& after) {
        SCOPED_TRACE(place);
        expect_error(ErrorKind::kInternal, {"moe: GEMMSMITH_CHECK=2 found", place},
                     [&] { check_gated(problem, before, after); });
    };
    const auto nothing = [] {};
    expect_mismatch(
        "row 0", [](GemmProblem& given) { given.epilogue.swiglu->function.clamp = INFINITY; }, nothing);
    expect_mismatch(
        "row 0", [](GemmProblem& given) { given.epilogue.swiglu->interleaved = true; }, nothing);
    expect_mismatch("row 8", unchanged, [&] { gemm.d_scales.back() *= 1.25F; });
    expect_mismatch("nan in d at row 0, column 5 of group 0", unchanged, [&] { gemm.d[5] = 0x7F; });
    expect_mismatch("row 0", unchanged, [&] {
        const auto magnitude = [](u8 code) { return std::abs(cpu::from_e4m3(code)); };
        *std::ranges::max_element(std::span(gemm.d).first(kScaleBlock), {}, magnitude) ^= 0x80;
    });
}

ISOLATED_TEST(GpuCheck, RefusesABadLayoutOfAGatedGemm) {
    GatedGemm gemm;
    gemm.ends[1] = GatedGemm::kRows + 1;
    expect_error(ErrorKind::kInvalidArgument, {"moe: grouped_layout[1] is 10"}, [&] {
        check_gated(
            gemm.describe(), unchanged, [] { ADD_FAILURE(); }, CheckLevel::kLayouts);
    });
}

// Runs a layer with the interleaved weights of `gemm`, which is always fused. The stand-in runs no kernel, so the test
// supplies the workspace, which starts with the experts' end offsets and is NaN in E4M3 where h will be.
void run_layer(GatedGemm& gemm) {
    constexpr int kRows = GatedGemm::kRows;
    const Operand weights = gemm.describe().b;
    const Allocator allocator{
        .allocate =
            [](void* user, std::size_t bytes, int /*device*/, void* /*stream*/) {
                auto* memory = static_cast<u8*>(std::aligned_alloc(256, bytes));
                std::fill_n(memory, bytes, 0);
                std::fill_n(memory + 1024, kRows * GatedGemm::kColumns, 0x7F);
                std::memcpy(memory, user, 2 * sizeof(std::int32_t));
                return static_cast<void*>(memory);
            },
        .release = [](void* /*user*/, void* memory, int /*device*/, void* /*stream*/) { std::free(memory); },
        .user = gemm.ends.data()};
    const TypedView tokens = view_of({gemm.b.data(), DType::kBF16, GatedGemm::kK, 1});
    dispatch::run(dispatch::MoeProblem{.call = "moe",
                                       .device = {.kind = Device::Kind::kCuda},
                                       .routing = {.tokens = kRows, .top_k = 1, .experts = 2, .numbers = 2},
                                       .x = {.values = tokens, .columns = GatedGemm::kK},
                                       .w_gate_up = weights,
                                       .w_down = weights,
                                       .out = tokens,
                                       .intermediate = GatedGemm::kColumns,
                                       .gate = {.function = {.clamp = INFINITY}},
                                       .interleaved = true},
                  {.stream = stand_in::create_stream(0), .allocator = allocator});
}

bool is_fused(const stand_in::Launch& launch) {
    return launch.kernel.find("gemm") != std::string::npos && launch.kernel.find("swiglu") != std::string::npos;
}

ISOLATED_TEST(GpuCheck, ReachesTheFusedGemmOfALayer) {
    set_variable("GEMMSMITH_CHECK", "2");
    GatedGemm gemm;
    expect_error(ErrorKind::kInternal, {"moe: GEMMSMITH_CHECK=2 found nan in d at row 0"}, [&] { run_layer(gemm); });
    EXPECT_TRUE(is_fused(stand_in::record().launches.back()));
    gemm.ends[1] = GatedGemm::kRows + 1;
    expect_error(ErrorKind::kInvalidArgument, {"moe: grouped_layout[1] is 10"}, [&] { run_layer(gemm); });
    EXPECT_EQ(std::ranges::count_if(stand_in::record().launches, is_fused), 1);
}

ISOLATED_TEST(FusedGemm, ItsPlansAreListedAndForced) {
    GatedGemm gemm;
    launch::thread_tuning() = {.lists = true};
    run_layer(gemm);
    const auto candidates = launch::thread_tuning().candidates;
    EXPECT_TRUE(stand_in::record().launches.empty());
    std::ptrdiff_t forced = 0;
    for (const auto& candidate : candidates) {
        if (candidate.kernel.name.find("swiglu") != std::string::npos) {
            launch::thread_tuning() = {.forced = candidate.fields};
            run_layer(gemm);
            EXPECT_EQ(std::ranges::count_if(stand_in::record().launches, is_fused), ++forced);
        }
    }
    EXPECT_GT(forced, 0);
}

}  // namespace
}  // namespace gemmsmith::test
