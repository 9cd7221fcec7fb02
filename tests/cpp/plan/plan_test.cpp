// What must hold of every plan, over seeded random requests on GPUs of every size.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <set>

#include "backends/portable/plan.h"
#include "backends/sm90/correction.h"
#include "backends/sm90/cost_constants.h"
#include "backends/sm90/plan.h"
#include "backends/sm90/source.h"
#include "backends/sm90/step_plan.h"
#include "dispatch/backends.h"
#include "dispatch/inspect.h"
#include "launch/fields.h"
#include "tests/cpp/plan/support.h"

namespace gemmsmith::testing {
namespace {

using namespace sm90;
using launch::Access;
using launch::Request;

constexpr int kMostSms = 144;
constexpr int kRequestsForEachCount = 12;
constexpr std::int64_t kMostOperandElements = std::int64_t{1} << 47;

int random_extent(Random& random, std::int64_t limit) {
    const int most = static_cast<int>(std::clamp<std::int64_t>(limit, 1, kMaxExtent));
    return random.one_of({random.size(std::min(most, 300)), random.size(std::min(most, 40000)),
                          random.between(1, std::min(most, 8192)), random.size(most), most});
}

Access random_access(Random& random, DType type, bool may_read_transposed) {
    const Access access = random.one_of(
        {Access::kDirect, Access::kDirect, Access::kTransposed, Access::kRepack, Access::kRepackTransposed});
    const bool can_be_read = bytes_of(type) == 2 && may_read_transposed;
    return access == Access::kTransposed && !can_be_read ? Access::kRepackTransposed : access;
}

void choose_operands(Request& request, Random& random) {
    DType a = random.one_of({DType::kE4M3, DType::kE4M3, DType::kE5M2, DType::kBF16, DType::kFP16});
    if (request.grouping == Grouping::kSymmetric || request.grouping == Grouping::kSummed) {
        a = random.one_of({DType::kBF16, DType::kFP16, DType::kFP32});
    }
    request.a = request.b = {a};
    if (is_fp8(a)) {
        const DType b = random.one_of({DType::kE4M3, DType::kE4M3, DType::kE5M2});
        request.a = kFp8Rows.with_element(a);
        request.b = (random.between(0, 3) == 0 ? kFp8Rows : kFp8Blocks).with_element(b);
        request.epilogue.has_gaps = request.grouping == Grouping::kNone && random.between(0, 5) == 0;
    }
    const bool contiguous = groups_rows(request.grouping) && request.grouping != Grouping::kMasked;
    request.a_access = random_access(random, a, !contiguous);
    request.b_access = request.grouping == Grouping::kSymmetric ? request.a_access : random_access(random, a, true);
    request.k_group_blocks = groups_k(request.grouping) ? ceil_div(request.k, kScaleBlock) + request.groups : 0;
    const bool takes_fp4 = a == DType::kE4M3 && !request.epilogue.has_gaps && request.k % kMxScaleBlock == 0 &&
                           (request.grouping == Grouping::kNone || groups_rows(request.grouping));
    if (takes_fp4) {
        request.b = kMxFp4.with_scale(random.one_of({ScaleType::kFP32, ScaleType::kUE8M0}));
        request.b_access = Access::kDirect;
        if (random.between(0, 1) == 1) {
            request.a = kStepRows.with_scale(request.b.scale);
            request.b = random.one_of({request.b, kStepRows, kStepBlocks.with_scale(request.b.scale)});
        }
    }
}

// Any request that a checked call can make.
Request random_request(Random& random, int sms) {
    Request request;
    if (random.between(0, 1) == 1) {
        request.grouping =
            random.one_of({Grouping::kRowIndices, Grouping::kRowEnds, Grouping::kMasked, Grouping::kKLengths,
                           Grouping::kKEnds, Grouping::kBatch, Grouping::kSymmetric, Grouping::kSummed});
        request.groups = random.one_of({random.size(64), random.size(kMaxGroups), static_cast<int>(kMaxGroups)});
        request.alignment = random.one_of({128, 128, random.size(512), random_extent(random, kMaxExtent)});
    }
    const std::int64_t most_elements = kMaxOutputElements / launch::d_matrices(request.grouping, request.groups);
    request.m = random_extent(random, most_elements);
    request.n = random_extent(random, most_elements / request.m);
    if (random.between(0, 1) == 1) {
        std::swap(request.m, request.n);
    }
    if (request.grouping == Grouping::kSymmetric) {
        request.m = request.n = std::min(request.m, request.n);
    }
    if (random.between(0, 9) > 0 || stacks_operands(request.grouping)) {
        const std::int64_t most_k = kMostOperandElements / request.groups / std::max(request.m, request.n);
        request.k = random_extent(random, std::min(most_k, kMaxExtent / request.terms() / 64 * 64));
        request.k -= request.k > kMxScaleBlock && random.between(0, 3) == 0 ? request.k % kMxScaleBlock : 0;
        choose_operands(request, random);
    }
    if (request.grouping == Grouping::kMasked || request.grouping == Grouping::kRowEnds) {
        request.expected_rows = random.one_of({0, random.size(request.m)});
    }
    request.epilogue.d = random.one_of({DType::kBF16, DType::kBF16, DType::kFP16, DType::kFP32});
    request.store = random.one_of({Store::kVectors, Store::kElements});
    const bool may_load_c = request.grouping == Grouping::kNone && request.k > 0 && !request.epilogue.has_gaps;
    if (may_load_c && request.epilogue.d != DType::kFP32 && random.between(0, 3) == 0) {
        request.store = Store::kVectorsWithC;
    }
    request.deterministic = random.between(0, 3) == 0;
    request.constant_weights = random.between(0, 1) == 1;
    request.pdl = random.between(0, 1) == 1;
    request.sm_limit = random.one_of({0, random.between(1, sms), random.between(1, kMostSms)});
    return request;
}

std::string fields_of(const Choice& choice) {
    return launch::fields_text(choice.tiling, choice);
}

using RequestCheck = std::function<void(const Request&, const Gpu&)>;

// Each count is both a GPU's number of SMs, and a limit on a full GPU. Stops at the first request that fails.
void for_random_requests(unsigned seed, const RequestCheck& check) {
    Random random(seed);
    for (int sms = 1; sms <= kMostSms; ++sms) {
        for (int index = 0; index < kRequestsForEachCount && !::testing::Test::HasFailure(); ++index) {
            const bool limited = index % 3 == 0;
            const Gpu gpu = gpu_with(limited ? kMostSms : sms);
            Request request = random_request(random, sms);
            request.sm_limit = limited ? sms : request.sm_limit;
            SCOPED_TRACE(concat(gpu.sms, " SMs, ", launch::fields_text(request)));
            check(request, gpu);
        }
    }
}

void for_random_plans(unsigned seed, const std::function<void(const GemmPlan&, const Gpu&)>& check) {
    for_random_requests(seed, [&](const Request& request, const Gpu& gpu) {
        const std::vector<GemmPlan> plans = ranked_plans(request, gpu);
        ASSERT_FALSE(plans.empty());
        for (const GemmPlan& plan : plans) {
            check(plan, gpu);
            ASSERT_FALSE(::testing::Test::HasFailure()) << fields_of(plan.choice);
        }
    });
}

// The texts of a target's kernels.
std::set<std::string> catalogue_of(const char* target, bool serving_only) {
    std::set<std::string> texts;
    for (const jit::KernelSource& source : dispatch::kernel_sources(target, serving_only)) {
        EXPECT_TRUE(texts.insert(source.text).second) << source.name << " is listed twice";
    }
    return texts;
}

bool is_for_serving(const Request& request) {
    const bool is_served = request.grouping == Grouping::kNone || groups_rows(request.grouping) ||
                           (request.grouping == Grouping::kBatch && request.store == Store::kVectors);
    return is_served && (!request.a.has_mx_blocks() || request.store == Store::kVectors) &&
           (request.store != Store::kVectorsWithC || request.a.is_fp8()) &&
           (request.a.element == DType::kE4M3 || request.a.element == DType::kBF16) &&
           request.b.element == request.a.element && request.epilogue.d == DType::kBF16 && !request.epilogue.has_gaps &&
           !request.b.has_row_scales() && request.a_access != Access::kTransposed &&
           request.b_access != Access::kTransposed;
}

void expect_launchable(const cuda::LaunchShape& launch, const Request& request, const Gpu& gpu) {
    EXPECT_GE(launch.ctas, 1);
    EXPECT_GE(launch.threads, 32);
    EXPECT_LE(launch.threads, 1024);
    ASSERT_GE(launch.cluster, 1);
    ASSERT_LE(launch.cluster, kMaxClusterSize);
    EXPECT_EQ(launch.ctas % launch.cluster, 0);
    EXPECT_LE(launch.shared_bytes, gpu.shared_bytes_per_cta);
    EXPECT_EQ(launch.dependent, request.pdl);
    if (request.sm_limit > 0 && request.sm_limit < gpu.sms) {
        EXPECT_LE(launch.ctas, request.sm_limit);
    }
}

std::vector<std::string> choices_of(const std::vector<GemmPlan>& plans) {
    std::vector<std::string> choices(plans.size());
    std::ranges::transform(plans, choices.begin(), [](const GemmPlan& plan) { return fields_of(plan.choice); });
    return choices;
}

TEST(Plans, AnExpertLayerStreamsItsWeightsWithTwoCtasPerSm) {
    Request request{.m = 1024, .n = 1536, .k = 2048, .grouping = Grouping::kRowEnds, .groups = 128, .expected_rows = 8};
    request.constant_layout = true;
    const auto choice = ranked_plans(request, launch::known_gpu("h200")).front().choice;
    EXPECT_TRUE(choice.tiling.swap_ab());
    EXPECT_EQ(choice.ctas_per_sm, 2);
}

// On an H100, a tile of 32 rows for experts of about 32 made such a layer a sixth slower.
TEST(Plans, AnExpertLayersTilesHoldMoreThanItsMeanExpert) {
    for (const char* gpu : {"h100", "h200"}) {
        for (const int rows : {16, 32}) {
            Request request{.m = 32 * rows, .n = 4096, .k = 7168, .grouping = Grouping::kRowEnds, .groups = 32};
            request.expected_rows = rows;
            request.constant_layout = true;
            EXPECT_GT(ranked_plans(request, launch::known_gpu(gpu)).front().schedule.tile_m, rows) << gpu;
        }
    }
}

TEST(PortablePlans, FitEachGpuAndComeFromTheCatalogue) {
    const std::vector<portable::PortableConfig> catalogue = portable::gemm_kernels(false);
    Random random(5);
    for (int index = 0; index < 600 && !HasFailure(); ++index) {
        const Gpu gpu = launch::known_gpu(random.one_of({"a100", "l40s", "h100"}));
        Request request = random_request(random, gpu.sms);
        if (request.a.is_fp8() && random.between(0, 1) == 1) {
            request.a.block_k = kMxScaleBlock;
            request.b = random.one_of({request.b, kMxFp4});
        }
        SCOPED_TRACE(concat(gpu.name, ", ", launch::fields_text(request)));
        const std::vector<portable::GemmPlan> plans = portable::ranked_plans(request, gpu);
        ASSERT_FALSE(plans.empty());
        for (const portable::GemmPlan& plan : plans) {
            expect_launchable(plan.launch, request, gpu);
            EXPECT_EQ(std::ranges::count(catalogue, plan.config), 1);
            EXPECT_TRUE(std::isfinite(plan.estimated_us));
            EXPECT_GE(plan.choice.stages, 2);
            EXPECT_TRUE(plan.config.tiling.slices == 1 || !request.deterministic);
        }
    }
}

TEST(Catalogue, ServingIsSmallAndHasNoKernelTwice) {
    for (const char* target : {"sm_90a", "sm_80"}) {
        const std::set<std::string> serving = catalogue_of(target, true);
        EXPECT_LE(serving.size(), 400);
        EXPECT_TRUE(std::ranges::includes(catalogue_of(target, false), serving)) << target;
    }
}

// A tiling that never wins only lengthens the warm-up, so remove any that a refit leaves unpicked.
TEST(Catalogue, EveryTilingIsPickedForSomeGemm) {
    const Request fp4{.b = kMxFp4};
    const Request plain{.a = {DType::kBF16}, .b = {DType::kBF16}};
    const Request gradient{.b = kFp8Rows, .epilogue = {DType::kFP32}};
    std::vector<std::pair<Request, Grouping>> kinds = {
        {{}, Grouping::kNone},      {{}, Grouping::kMasked},       {fp4, Grouping::kNone},
        {fp4, Grouping::kMasked},   {plain, Grouping::kNone},      {plain, Grouping::kMasked},
        {plain, Grouping::kSummed}, {plain, Grouping::kSymmetric}, {gradient, Grouping::kNone}};
    for (const OperandFormat& b : kStepWeights) {
        kinds.emplace_back(Request{.a = kStepRows, .b = b}, Grouping::kNone);
        kinds.emplace_back(Request{.a = kStepRows, .b = b}, Grouping::kMasked);
    }
    const Gpu gpu = launch::known_gpu("h200");
    Random random(8);
    for (auto [request, grouping] : kinds) {
        request.grouping = grouping;
        std::vector<Tiling> unpicked = tilings_for(config_for(request, {}));
        for (int attempt = 0; attempt < 50000 && !unpicked.empty(); ++attempt) {
            request.m = random.size(8192);
            request.n = grouping == Grouping::kSymmetric ? request.m : 64 * random.size(512);
            request.k = 128 * random.size(128);
            request.groups = grouping == Grouping::kNone ? 1 : random.size(256);
            std::erase(unpicked, ranked_plans(request, gpu).front().choice.tiling);
        }
        for (const Tiling& tiling : unpicked) {
            ADD_FAILURE() << name_of(config_for(request, tiling)) << ": " << fields_of(Choice{.tiling = tiling});
        }
    }
}

// A warpgroup that asks for more registers than the others gave up would wait for ever.
TEST(Catalogue, RegisterBudgetsAddUp) {
    for (const GemmConfig& config : gemm_kernels(false)) {
        const Tiling& tiling = config.tiling;
        const auto [entry, producer, consumer] = tiling.registers();
        SCOPED_TRACE(name_of(config));
        for (const int registers : {entry, producer, consumer}) {
            ASSERT_TRUE(registers >= 24 && registers <= 256 && registers % 8 == 0) << registers;
        }
        ASSERT_LE(entry * tiling.threads() * tiling.register_shares(), 65536);
        ASSERT_LE(producer, entry);
        ASSERT_GE(consumer, entry);
        ASSERT_LE(128 * (producer + tiling.warpgroups * consumer), tiling.threads() * entry);
        ASSERT_LT(tiling.subtiles() * tiling.width / 2, consumer) << "the accumulators alone fill the registers";
    }
}

TEST(Planner, UsesOnlyKernelsOfTheCatalogue) {
    const std::set<std::string> whole = catalogue_of("sm_90a", false);
    const std::set<std::string> serving = catalogue_of("sm_90a", true);
    int serving_plans = 0;
    for_random_requests(1, [&](const Request& request, const Gpu& gpu) {
        const bool serves = is_for_serving(request);
        std::vector<Tiling> seen;  // plans of one tiling have the same kernels
        for (const GemmPlan& plan : ranked_plans(request, gpu)) {
            serving_plans += serves ? 1 : 0;
            if (std::ranges::count(seen, plan.choice.tiling) > 0) {
                continue;
            }
            seen.push_back(plan.choice.tiling);
            for (const launch::Launch& step : kBackend.plan(launch::Choice(plan.choice), request, gpu).launches) {
                const jit::KernelSource source = step.source();
                EXPECT_TRUE((serves ? serving : whole).contains(source.text)) << source.name;
            }
        }
    });
    EXPECT_GT(serving_plans, 1000);
}

TEST(Planner, LaunchesAreWithinTheDriversLimits) {
    static constexpr int kReservedBytes = 1024;  // for each resident CTA
    static constexpr int kLongestBoxSide = 256;
    for_random_plans(2, [](const GemmPlan& plan, const Gpu& gpu) {
        const cuda::LaunchShape& launch = plan.launch;
        const ScheduleShape& shape = plan.schedule;
        const int ctas_per_sm = plan.choice.ctas_per_sm;
        expect_launchable(launch, plan.request, gpu);
        EXPECT_EQ(launch.shared_bytes, plan.layout.bytes);
        EXPECT_LE(ctas_per_sm * (launch.shared_bytes + kReservedBytes), gpu.shared_bytes_per_cta + kReservedBytes);
        EXPECT_LE(launch.ctas / launch.cluster, ctas_per_sm * gpu.cluster_capacity.at(launch.cluster));
        EXPECT_LE(shape.tile_m / (shape.may_multicast_a() ? 2 : 1), kLongestBoxSide);
        EXPECT_LE(shape.tile_n / (shape.may_multicast_b() ? 2 : 1), kLongestBoxSide);
        if (shape.split_k > 1) {
            EXPECT_EQ(shape.cluster_tiles, shape.clusters) << "a cluster that splits K takes one tile";
        }
        if (plan.preparation.k_table) {
            expect_launchable(*plan.preparation.k_table, plan.request, gpu);
        }
        for (const auto& step : {plan.preparation.repack_a, plan.preparation.repack_b}) {
            if (step) {
                expect_launchable(step->launch, plan.request, gpu);
            }
        }
    });
}

TEST(Planner, SharedMemoryRegionsAreAlignedAndApart) {
    struct Region {
        const char* name;
        int first;
        int bytes;
        int alignment;
    };
    for_random_plans(3, [](const GemmPlan& plan, const Gpu& /*gpu*/) {
        const GemmConfig& config = plan.config;
        const SharedLayout& layout = plan.layout;
        const Buffering& buffering = layout.buffering;
        const StageLayout stage(config);
        EXPECT_GE(buffering.stages, 2);
        EXPECT_LE(plan.preload_blocks, buffering.stages);
        EXPECT_EQ((stage.a | stage.b | stage.tile_bytes) % 1024, 0) << "the swizzle repeats every 1024 bytes";
        EXPECT_EQ(stage.header_bytes % 16, 0);

        const int store_buffers = config.tiling.consumer_warps() * buffering.store_buffers;
        const Region tiles{"tiles", 0, buffering.stages * stage.tile_bytes, 1024};
        const Region reduction_buffer{"reduction buffer", layout.reduction_buffer,
                                      reduction_buffer_bytes(config, plan.schedule.split_k) + mirror_bytes(config), 16};
        const Region staging{"staging", layout.staging, store_buffers * store_buffer_bytes(config), 1024};
        const Region headers{"headers", layout.headers, buffering.stages * stage.header_bytes, 16};
        const Region control{"control", layout.control, sizeof(Control), alignof(Control)};
        const std::array regions = {&tiles, &reduction_buffer, &staging, &headers, &control};
        for (std::size_t i = 0; i < regions.size(); ++i) {
            const Region& one = *regions.at(i);
            EXPECT_EQ(one.first % one.alignment, 0) << one.name;
            EXPECT_TRUE(one.first >= 0 && one.first + one.bytes <= layout.bytes) << one.name;
            for (std::size_t j = 0; j < i; ++j) {
                const Region& other = *regions.at(j);
                const bool may_overlap =
                    buffering.reduction_aliases_tiles && &one == &reduction_buffer && &other == &tiles;
                const bool overlaps =
                    std::max(one.first, other.first) < std::min(one.first + one.bytes, other.first + other.bytes);
                EXPECT_TRUE(may_overlap || !overlaps) << one.name << " and " << other.name;
            }
        }
    });
}

TEST(Planner, DeterministicModeNeverSplitsK) {
    int splits_otherwise = 0;
    for_random_plans(4, [&](const GemmPlan& plan, const Gpu& /*gpu*/) {
        if (plan.request.deterministic) {
            EXPECT_EQ(plan.schedule.split_k, 1);
        } else if (plan.schedule.split_k > 1) {
            ++splits_otherwise;
        }
    });
    EXPECT_GT(splits_otherwise, 100);
}

TEST(Planner, AlignedDenseInputsNeedNoWorkspace) {
    Random random(5);
    for (int sms = 1; sms <= kMostSms; ++sms) {
        const DType type = random.one_of({DType::kE4M3, DType::kE5M2, DType::kBF16, DType::kFP16});
        GemmProblem problem{
            .m = random.size(40000), .n = random.size(40000), .k = std::int64_t{16} * random.size(4000)};
        problem.a.values = {.dtype = type, .row_stride = problem.k, .column_stride = 1};
        problem.a.format = is_fp8(type) ? kFp8Rows.with_element(type) : OperandFormat{type};
        problem.b = problem.a;
        problem.b.format.block_rows = is_fp8(type) ? random.one_of({1, kScaleRows}) : 1;
        problem.d = {.dtype = DType::kBF16, .row_stride = problem.n, .column_stride = 1};
        const Request request = launch::request_for(problem);
        const std::vector<GemmPlan> plans = ranked_plans(request, gpu_with(sms));
        ASSERT_FALSE(plans.empty()) << request;
        for (const GemmPlan& plan : plans) {
            ASSERT_EQ(plan.preparation.workspace_bytes, 0) << request << "\n" << fields_of(plan.choice);
        }
    }
}

// Another plan could give other bits, and neither setting may change a result.
TEST(Planner, TheChoiceIgnoresPdlAndConstantWeights) {
    for_random_requests(6, [](const Request& request, const Gpu& gpu) {
        const std::string choice = fields_of(ranked_plans(request, gpu).at(0).choice);
        for (const auto flag : {&Request::pdl, &Request::constant_weights}) {
            Request other = request;
            other.*flag = !(request.*flag);
            EXPECT_EQ(fields_of(ranked_plans(other, gpu).at(0).choice), choice);
        }
    });
}

// Callers restore the setting with the count that they read before.
TEST(Planner, ALimitOfAllTheSmsIsNoLimit) {
    for_random_requests(10, [](Request request, const Gpu& gpu) {
        request.sm_limit = 0;
        const std::vector<std::string> choices = choices_of(ranked_plans(request, gpu));
        request.sm_limit = gpu.sms;
        EXPECT_EQ(choices_of(ranked_plans(request, gpu)), choices);
    });
}

TEST(Planner, RefusesForcedFieldsThatTheKernelCannotRun) {
    const auto force = [](const char* field) {
        const char* tiling = "warpgroups=2 right_parts=2 width=128 overlaps_epilogue=1 rotated=1 ";
        plan_from_fields(concat(tiling, field), {.m = 4000, .n = 4096, .k = 512}, gpu_with(132));
    };
    EXPECT_NO_THROW(force("wave_rotation=132 store_buffers=2"));
    for (const char* field : {"wave_rotation=133", "wave_rotation=-1", "store_buffers=1"}) {
        EXPECT_THROW(force(field), Error) << field;
    }
}

TEST(Planner, SwigluIsNeitherTailSplitNorEstimatedAsIfItWere) {
    const Gpu gpu = launch::known_gpu("h200");
    const Request request{
        .m = 1024, .n = 2048, .k = 7168, .grouping = Grouping::kMasked, .groups = 4, .expected_rows = 512};
    Request gated = request;
    gated.epilogue.gate = Gate::kSwiglu;
    const GemmPlan plan = ranked_plans(gated, gpu).front();
    EXPECT_FALSE(plan.schedule.splits_tail);
    EXPECT_EQ(plan.estimated_us, estimate(plan, gpu).total());
    EXPECT_TRUE(plan_with(plan.choice, request, gpu).value().schedule.splits_tail);
}

TEST(Planner, FusesSwigluOnlyWhereThatIsFaster) {
    const auto gains = [](Gate gate, int rows) {
        return kBackend.gains_by_fusing({.m = 32 * rows,
                                         .n = 4096,
                                         .k = 7168,
                                         .epilogue = {.gate = gate},
                                         .grouping = Grouping::kRowEnds,
                                         .groups = 32,
                                         .expected_rows = rows},
                                        launch::known_gpu("h200"));
    };
    EXPECT_TRUE(gains(Gate::kSwiglu, 2048));
    EXPECT_FALSE(gains(Gate::kSwiglu, 1));
    EXPECT_TRUE(gains(Gate::kInterleavedSwiglu, 1));
}

TEST(Backends, TheFirstThatSupportsAGemmGetsIt) {
    const cuda::InstructionSet hopper{.generation = 90, .has_wgmma = true};
    const cuda::InstructionSet ampere{.generation = 80};
    GemmProblem problem{.m = 128, .n = 256, .k = 128, .a = {.format = kFp8Rows}, .b = {.format = kFp8Blocks}};
    problem.b.values = {.dtype = DType::kE4M3, .row_stride = 128, .column_stride = 1};
    EXPECT_EQ(dispatch::backend_for(problem, hopper), &sm90::kBackend);
    EXPECT_EQ(dispatch::backend_for(problem, ampere), &portable::kBackend);
    problem.epilogue.swiglu.emplace();
    EXPECT_EQ(dispatch::backend_for(problem, hopper), &sm90::kBackend);
    EXPECT_EQ(dispatch::backend_for(problem, ampere), nullptr);
    problem.epilogue = {};
    problem.a.format.block_k = kMxScaleBlock;
    EXPECT_EQ(dispatch::backend_for(problem, hopper), &sm90::kBackend);
    problem.a.format.element = DType::kE5M2;
    EXPECT_EQ(dispatch::backend_for(problem, hopper), &portable::kBackend);
}

TEST(Planner, ScalesThatSpanKArePlannedLikeBlocks) {
    const Gpu gpu = launch::known_gpu("h100");
    const OperandFormat per_tensor{.scale = ScaleType::kFP32, .block_rows = kWholeExtent, .block_k = kWholeExtent};
    for (const int m : {1, 64, 300, 4096}) {
        Request request{.m = m, .n = 4096, .k = 7168};
        std::vector<GemmPlan> plans = ranked_plans(request, gpu);
        request.a = request.b = per_tensor;
        EXPECT_EQ(choices_of(ranked_plans(request, gpu)), choices_of(plans)) << request;

        // A column scale leaves no registers for stream-K.
        std::erase_if(plans, [](const GemmPlan& plan) { return plan.choice.tiling.streams_k; });
        request.a = request.b = kFp8Channels;
        EXPECT_EQ(choices_of(ranked_plans(request, gpu)), choices_of(plans)) << request;
    }
}

TEST(Planner, AMaskWithNoHintIsPlannedAsIfItWereFull) {
    Request request{.m = 96, .n = 2048, .k = 2048, .grouping = Grouping::kMasked, .groups = 32};
    const auto estimate = [&] {
        return plan_with({.tiling = {.warpgroups = 2, .width = 128}}, request, gpu_with(132)).value().estimated_us;
    };
    const double unhinted = estimate();
    request.expected_rows = request.m;
    EXPECT_EQ(estimate(), unhinted);
}

TEST(Planner, HonoursTileMultiplesThatSomeTilingMeets) {
    Random random(7);
    std::array<int, 2> unmet_and_met{};
    for_random_requests(8, [&](const Request& free, const Gpu& gpu) {
        Request request = free;
        request.tile_multiple_m = random.one_of({1, 16, 64, 128, 256, 7});
        request.tile_multiple_n = random.one_of({1, 32, 48, 128, 256});
        const auto meets = [&](const GemmPlan& plan) {
            return plan.config.tiling.m() % request.tile_multiple_m == 0 &&
                   plan.config.tiling.n() % request.tile_multiple_n == 0;
        };
        const std::vector<GemmPlan> unconstrained = ranked_plans(free, gpu);
        const std::vector<GemmPlan> plans = ranked_plans(request, gpu);
        const bool can_be_met = std::ranges::any_of(unconstrained, meets);
        ++unmet_and_met.at(can_be_met ? 1 : 0);
        ASSERT_FALSE(plans.empty());
        if (can_be_met) {
            EXPECT_TRUE(std::ranges::all_of(plans, meets));
        } else {
            EXPECT_EQ(choices_of(plans), choices_of(unconstrained));
        }
    });
    EXPECT_GT(std::ranges::min(unmet_and_met), 100);
}

TEST(Planner, CorrectsOnlyTheMainloopsThatTheSweepsCover) {
    const Gpu gpu = launch::known_gpu("h200");
    const auto is_corrected = [&](Request request) {
        request.m = 300;
        request.n = 4096;
        request.k = 2048;
        const GemmPlan plan = ranked_plans(request, gpu).front();
        const Workload work = workload_of(plan, gpu);
        return plan.estimated_us != uncorrected_estimate(plan, gpu, work, kFittedConstants).total();
    };
    EXPECT_TRUE(is_corrected({}));
    EXPECT_TRUE(is_corrected({.b = kFp8Rows, .epilogue = {DType::kFP32}}));
    EXPECT_TRUE(is_corrected({.b = kMxFp4}));
    EXPECT_TRUE(is_corrected({.store = Store::kElements}));
    EXPECT_TRUE(is_corrected({.a = {DType::kBF16}, .b = {DType::kBF16}, .b_access = Access::kTransposed}));
    EXPECT_FALSE(is_corrected({.epilogue = {DType::kFP32}}));
    EXPECT_FALSE(is_corrected({.sm_limit = 112}));
}

TEST(Planner, EstimatesAreFinitePositiveAndInOrder) {
    for_random_requests(9, [](const Request& request, const Gpu& gpu) {
        const std::vector<GemmPlan> plans = ranked_plans(request, gpu);
        EXPECT_TRUE(std::ranges::is_sorted(plans, {}, &GemmPlan::estimated_us));
        for (const GemmPlan& plan : plans) {
            const Estimate parts = estimate(plan, gpu);
            ASSERT_TRUE(std::isfinite(plan.estimated_us) && plan.estimated_us > 0) << plan.estimated_us << "\n"
                                                                                   << fields_of(plan.choice);
            ASSERT_GE(std::min({parts.fixed, parts.sm, parts.latency, parts.memory, parts.l2, parts.power}), 0)
                << fields_of(plan.choice);
        }
    });
}

}  // namespace
}  // namespace gemmsmith::testing
