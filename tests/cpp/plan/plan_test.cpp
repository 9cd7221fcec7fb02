// What must hold of every plan, over seeded random requests on cards of every size.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "core/error.h"
#include "plan/catalogue.h"
#include "plan/correction.h"
#include "plan/cost_model.h"
#include "plan/moe_kernels.h"
#include "plan/plan_text.h"
#include "plan/portable.h"
#include "tests/cpp/plan/support.h"

namespace gemmsmith::testing {
namespace {

using plan::Access;
using plan::Plan;
using plan::Request;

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
    request.a = random.one_of({DType::kE4M3, DType::kE4M3, DType::kE5M2, DType::kBF16, DType::kFP16});
    if (request.grouping == Grouping::kSymmetric || request.grouping == Grouping::kSummed) {
        request.a = random.one_of({DType::kBF16, DType::kFP16, DType::kFP32});
    }
    request.b = is_fp8(request.a) ? random.one_of({DType::kE4M3, DType::kE4M3, DType::kE5M2}) : request.a;
    request.b_row_scales = is_fp8(request.a) && random.between(0, 3) == 0;
    request.has_gaps = is_fp8(request.a) && request.grouping == Grouping::kNone && random.between(0, 5) == 0;
    const bool contiguous = groups_rows(request.grouping) && request.grouping != Grouping::kMasked;
    request.a_access = random_access(random, request.a, !contiguous);
    request.b_access =
        request.grouping == Grouping::kSymmetric ? request.a_access : random_access(random, request.b, true);
    request.k_group_blocks = groups_k(request.grouping) ? ceil_div(request.k, kScaleBlock) + request.groups : 0;
    const bool takes_fp4 = request.a == DType::kE4M3 && !request.has_gaps && request.k % kMxScaleBlock == 0 &&
                           (request.grouping == Grouping::kNone || groups_rows(request.grouping));
    if (takes_fp4) {
        request.b = DType::kE2M1;
        request.b_access = Access::kDirect;
        request.b_row_scales = true;
        request.b_scale_k = kMxScaleBlock;
        request.b_packed_scales = random.between(0, 1) == 1;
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
    const std::int64_t most_elements = kMaxOutputElements / plan::d_matrices(request.grouping, request.groups);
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
    request.d = random.one_of({DType::kBF16, DType::kBF16, DType::kFP16, DType::kFP32});
    request.store = random.one_of({Store::kVectors, Store::kElements});
    request.deterministic = random.between(0, 3) == 0;
    request.constant_weights = random.between(0, 1) == 1;
    request.pdl = random.between(0, 1) == 1;
    request.sm_limit = random.one_of({0, random.between(1, sms), random.between(1, kMostSms)});
    return request;
}

using RequestCheck = std::function<void(const Request&, const Gpu&)>;

// Each count is both a card's number of SMs, and a limit on a full card. Stops at the first request that fails.
void for_random_requests(unsigned seed, const RequestCheck& check) {
    Random random(seed);
    for (int sms = 1; sms <= kMostSms; ++sms) {
        for (int index = 0; index < kRequestsForEachCount && !::testing::Test::HasFailure(); ++index) {
            const bool limited = index % 3 == 0;
            const Gpu gpu = gpu_with(limited ? kMostSms : sms);
            Request request = random_request(random, sms);
            request.sm_limit = limited ? sms : request.sm_limit;
            SCOPED_TRACE(concat(gpu.sms, " SMs, ", plan::fields_of(request)));
            check(request, gpu);
        }
    }
}

void for_random_plans(unsigned seed, const std::function<void(const Plan&, const Gpu&)>& check) {
    for_random_requests(seed, [&](const Request& request, const Gpu& gpu) {
        const std::vector<Plan> plans = plan::ranked_plans(request, gpu);
        ASSERT_FALSE(plans.empty());
        for (const Plan& plan : plans) {
            check(plan, gpu);
            ASSERT_FALSE(::testing::Test::HasFailure()) << plan;
        }
    });
}

std::vector<plan::Kernel> kernels_of(const Plan& plan) {
    std::vector<plan::Kernel> kernels = {plan::ProbeConfig{}, plan.config};
    if (plan.k_table) {
        kernels.emplace_back(plan::KTableConfig{});
    }
    for (const auto& step : {plan.repack_a, plan.repack_b}) {
        if (step) {
            kernels.emplace_back(step->config);
        }
    }
    return kernels;
}

// Kernels by name, which is much faster to search than a list of thousands.
class Catalogue {
public:
    explicit Catalogue(const std::vector<plan::Kernel>& kernels) {
        for (const plan::Kernel& kernel : kernels) {
            kernels_.emplace(plan::name_of(kernel), kernel);
        }
    }

    [[nodiscard]] bool has(const plan::Kernel& kernel) const {
        const auto [first, last] = kernels_.equal_range(plan::name_of(kernel));
        return std::any_of(first, last, [&](const auto& entry) { return entry.second == kernel; });
    }

private:
    std::multimap<std::string, plan::Kernel> kernels_;
};

bool is_for_serving(const Request& request) {
    const bool is_served = request.grouping == Grouping::kNone || groups_rows(request.grouping) ||
                           (request.grouping == Grouping::kBatch && request.store == Store::kVectors);
    return is_served && (request.a == DType::kE4M3 || request.a == DType::kBF16) && request.b == request.a &&
           request.d == DType::kBF16 && !request.has_gaps && !request.b_row_scales &&
           request.a_access != Access::kTransposed && request.b_access != Access::kTransposed;
}

void expect_launchable(const cuda::LaunchShape& launch, const Request& request, const Gpu& gpu) {
    EXPECT_GE(launch.blocks, 1);
    EXPECT_GE(launch.threads, 32);
    EXPECT_LE(launch.threads, 1024);
    ASSERT_GE(launch.cluster, 1);
    ASSERT_LE(launch.cluster, kMaxClusterSize);
    EXPECT_EQ(launch.blocks % launch.cluster, 0);
    EXPECT_LE(launch.shared_bytes, gpu.shared_bytes_per_block);
    EXPECT_EQ(launch.dependent, request.pdl);
    if (request.sm_limit > 0 && request.sm_limit < gpu.sms) {
        EXPECT_LE(launch.blocks, request.sm_limit);
    }
}

std::vector<std::string> choices_of(const std::vector<Plan>& plans) {
    std::vector<std::string> choices(plans.size());
    std::ranges::transform(plans, choices.begin(), [](const Plan& plan) { return plan::fields_of(plan.choice); });
    return choices;
}

TEST(Plans, AnExpertLayerStreamsItsWeightsWithTwoCtasPerSm) {
    Request request{.m = 1024, .n = 1536, .k = 2048, .grouping = Grouping::kRowEnds, .groups = 128, .expected_rows = 8};
    request.constant_layout = true;
    const plan::Choice choice = plan::ranked_plans(request, plan::known_gpu("h200")).front().choice;
    EXPECT_TRUE(choice.tiling.skinny());
    EXPECT_EQ(choice.residents, 2);
}

TEST(PortablePlans, FitEachCardAndComeFromTheCatalogue) {
    const Catalogue catalogue(plan::portable_catalogue(false));
    Random random(5);
    for (int index = 0; index < 600 && !HasFailure(); ++index) {
        const Gpu gpu = plan::known_gpu(random.one_of({"a100", "l40s", "h100"}));
        Request request = random_request(random, gpu.sms);
        if (is_fp8(request.a) && random.between(0, 1) == 1) {
            request.a_scale_k = kMxScaleBlock;
            request.b = random.one_of({request.b, DType::kE2M1});
        }
        SCOPED_TRACE(concat(gpu.name, ", ", plan::fields_of(request)));
        const std::vector<plan::PortablePlan> plans = plan::ranked_portable_plans(request, gpu);
        ASSERT_FALSE(plans.empty());
        for (const plan::PortablePlan& plan : plans) {
            expect_launchable(plan.launch, request, gpu);
            EXPECT_TRUE(catalogue.has(plan.config));
            EXPECT_TRUE(std::isfinite(plan.estimated_us));
            EXPECT_GE(plan.choice.stages, 2);
            EXPECT_TRUE(plan.config.tiling.slices == 1 || !request.deterministic);
        }
    }
}

TEST(Catalogue, ServingIsSmallAndHasNoKernelTwice) {
    const std::vector<plan::Kernel> serving = plan::serving_catalogue();
    const Catalogue whole(plan::whole_catalogue());
    EXPECT_LE(serving.size(), 400);
    std::set<std::string> sources;
    for (const plan::Kernel& kernel : serving) {
        EXPECT_TRUE(sources.insert(plan::source_of(kernel).text).second) << plan::name_of(kernel);
        EXPECT_TRUE(whole.has(kernel)) << plan::name_of(kernel);
    }
}

// A tiling that never wins only lengthens the warm-up, so remove any that a refit leaves unpicked.
TEST(Catalogue, EveryTilingIsPickedForSomeProduct) {
    const Request fp4{.b = DType::kE2M1, .b_row_scales = true, .b_scale_k = kMxScaleBlock, .b_packed_scales = true};
    const Request plain{.a = DType::kBF16, .b = DType::kBF16};
    const Request gradient{.d = DType::kFP32, .b_row_scales = true};
    const std::vector<std::pair<Request, Grouping>> kinds = {
        {{}, Grouping::kNone},      {{}, Grouping::kMasked},       {fp4, Grouping::kNone},
        {fp4, Grouping::kMasked},   {plain, Grouping::kNone},      {plain, Grouping::kMasked},
        {plain, Grouping::kSummed}, {plain, Grouping::kSymmetric}, {gradient, Grouping::kNone}};
    const Gpu gpu = plan::known_gpu("h200");
    Random random(8);
    for (auto [request, grouping] : kinds) {
        request.grouping = grouping;
        std::vector<Tiling> unpicked = plan::tilings_for(request.config({}));
        for (int attempt = 0; attempt < 5000 && !unpicked.empty(); ++attempt) {
            request.m = random.size(8192);
            request.n = grouping == Grouping::kSymmetric ? request.m : 64 * random.size(512);
            request.k = 128 * random.size(128);
            request.groups = grouping == Grouping::kNone ? 1 : random.size(256);
            std::erase(unpicked, plan::ranked_plans(request, gpu).front().choice.tiling);
        }
        for (const Tiling& tiling : unpicked) {
            ADD_FAILURE() << plan::name_of(request.config(tiling)) << ": "
                          << plan::fields_of(plan::Choice{.tiling = tiling});
        }
    }
}

// A warpgroup that asks for more registers than the others gave up would wait for ever.
TEST(Catalogue, RegisterBudgetsAddUp) {
    for (const plan::Kernel& kernel : plan::whole_catalogue()) {
        const auto* config = std::get_if<GemmConfig>(&kernel);
        if (config == nullptr) {
            continue;
        }
        const Tiling& tiling = config->tiling;
        const auto [entry, producer, consumer] = tiling.registers();
        SCOPED_TRACE(plan::name_of(kernel));
        for (const int registers : {entry, producer, consumer}) {
            ASSERT_TRUE(registers >= 24 && registers <= 256 && registers % 8 == 0) << registers;
        }
        ASSERT_LE(entry * tiling.threads() * tiling.blocks_per_sm, 65536);
        ASSERT_LE(producer, entry);
        ASSERT_GE(consumer, entry);
        ASSERT_LE(128 * (producer + tiling.warpgroups * consumer), tiling.threads() * entry);
        ASSERT_LT(tiling.pieces() * tiling.width / 2, consumer) << "the sums alone fill the registers";
    }
}

TEST(Planner, UsesOnlyKernelsOfTheCatalogue) {
    const Catalogue whole(plan::whole_catalogue());
    const Catalogue serving(plan::serving_catalogue());
    int serving_plans = 0;
    for_random_plans(1, [&](const Plan& plan, const Gpu& /*gpu*/) {
        const bool serves = is_for_serving(plan.request);
        serving_plans += serves ? 1 : 0;
        for (const plan::Kernel& kernel : kernels_of(plan)) {
            EXPECT_TRUE(whole.has(kernel)) << plan::name_of(kernel);
            EXPECT_TRUE(!serves || serving.has(kernel)) << plan::name_of(kernel);
        }
    });
    EXPECT_GT(serving_plans, 1000);
}

TEST(Planner, LaunchesAreWithinTheDriversLimits) {
    static constexpr int kReservedBytes = 1024;  // for each resident block
    static constexpr int kLongestBoxSide = 256;
    for_random_plans(2, [](const Plan& plan, const Gpu& gpu) {
        const cuda::LaunchShape& launch = plan.launch;
        const ScheduleShape& shape = plan.schedule;
        const int residents = plan.choice.residents;
        expect_launchable(launch, plan.request, gpu);
        EXPECT_EQ(launch.shared_bytes, plan.layout.bytes);
        EXPECT_LE(residents * (launch.shared_bytes + kReservedBytes), gpu.shared_bytes_per_block + kReservedBytes);
        EXPECT_LE(launch.blocks / launch.cluster, residents * gpu.cluster_capacity.at(launch.cluster));
        EXPECT_LE(shape.tile_m / (shape.may_share_a() ? 2 : 1), kLongestBoxSide);
        EXPECT_LE(shape.tile_n / (shape.may_share_b() ? 2 : 1), kLongestBoxSide);
        if (shape.split > 1) {
            EXPECT_EQ(shape.patches, shape.clusters) << "a cluster that splits K takes one tile";
        }
        if (plan.k_table) {
            expect_launchable(*plan.k_table, plan.request, gpu);
        }
        for (const auto& step : {plan.repack_a, plan.repack_b}) {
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
    for_random_plans(3, [](const Plan& plan, const Gpu& /*gpu*/) {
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
        const Region inbox{"inbox", layout.inbox, inbox_bytes(config, plan.schedule.split) + mirror_bytes(config), 16};
        const Region staging{"staging", layout.staging, store_buffers * store_buffer_bytes(config), 1024};
        const Region headers{"headers", layout.headers, buffering.stages * stage.header_bytes, 16};
        const Region control{"control", layout.control, sizeof(Control), alignof(Control)};
        const std::array regions = {&tiles, &inbox, &staging, &headers, &control};
        for (std::size_t i = 0; i < regions.size(); ++i) {
            const Region& one = *regions.at(i);
            EXPECT_EQ(one.first % one.alignment, 0) << one.name;
            EXPECT_TRUE(one.first >= 0 && one.first + one.bytes <= layout.bytes) << one.name;
            for (std::size_t j = 0; j < i; ++j) {
                const Region& other = *regions.at(j);
                const bool may_overlap = buffering.inbox_over_tiles && &one == &inbox && &other == &tiles;
                const bool overlaps =
                    std::max(one.first, other.first) < std::min(one.first + one.bytes, other.first + other.bytes);
                EXPECT_TRUE(may_overlap || !overlaps) << one.name << " and " << other.name;
            }
        }
    });
}

TEST(Planner, DeterministicModeNeverSplitsK) {
    int splits_otherwise = 0;
    for_random_plans(4, [&](const Plan& plan, const Gpu& /*gpu*/) {
        if (plan.request.deterministic) {
            EXPECT_EQ(plan.schedule.split, 1);
        } else if (plan.schedule.split > 1) {
            ++splits_otherwise;
        }
    });
    EXPECT_GT(splits_otherwise, 100);
}

TEST(Planner, AlignedDenseInputsNeedNoScratch) {
    Random random(5);
    for (int sms = 1; sms <= kMostSms; ++sms) {
        const DType type = random.one_of({DType::kE4M3, DType::kE5M2, DType::kBF16, DType::kFP16});
        GemmProblem problem{
            .m = random.size(40000), .n = random.size(40000), .k = std::int64_t{16} * random.size(4000)};
        problem.a.values = {.dtype = type, .row_stride = problem.k, .column_stride = 1};
        problem.b = {.values = problem.a.values, .rows_per_scale = random.one_of({1, kScaleRows})};
        problem.d = {.dtype = DType::kBF16, .row_stride = problem.n, .column_stride = 1};
        const Request request = plan::request_for(problem);
        const std::vector<Plan> plans = plan::ranked_plans(request, gpu_with(sms));
        ASSERT_FALSE(plans.empty()) << request;
        for (const Plan& plan : plans) {
            ASSERT_EQ(plan.scratch_bytes, 0) << request << "\n" << plan;
        }
    }
}

// Another plan could give other bits, and neither setting may change a result.
TEST(Planner, TheChoiceIgnoresPdlAndConstantWeights) {
    for_random_requests(6, [](const Request& request, const Gpu& gpu) {
        const std::string choice = plan::fields_of(plan::ranked_plans(request, gpu).at(0).choice);
        for (const auto flag : {&Request::pdl, &Request::constant_weights}) {
            Request other = request;
            other.*flag = !(request.*flag);
            EXPECT_EQ(plan::fields_of(plan::ranked_plans(other, gpu).at(0).choice), choice);
        }
    });
}

// Callers restore the setting with the count that they read before.
TEST(Planner, ALimitOfAllTheSmsIsNoLimit) {
    for_random_requests(10, [](Request request, const Gpu& gpu) {
        request.sm_limit = 0;
        const std::vector<std::string> choices = choices_of(plan::ranked_plans(request, gpu));
        request.sm_limit = gpu.sms;
        EXPECT_EQ(choices_of(plan::ranked_plans(request, gpu)), choices);
    });
}

TEST(Planner, RefusesForcedFieldsThatTheKernelCannotRun) {
    const auto force = [](const char* field) {
        const char* tiling = "warpgroups=2 right_parts=2 width=128 defers_store=1 rotated=1 ";
        plan::plan_from_fields(concat(tiling, field), {.m = 4000, .n = 4096, .k = 512}, gpu_with(132));
    };
    EXPECT_NO_THROW(force("shift=132 store_buffers=2"));
    for (const char* field : {"shift=133", "shift=-1", "store_buffers=1"}) {
        EXPECT_THROW(force(field), Error) << field;
    }
}

TEST(Planner, SwigluIsNeitherHalvedNorEstimatedAsIfItWere) {
    const Gpu gpu = plan::known_gpu("h200");
    const Request request{
        .m = 1024, .n = 2048, .k = 7168, .grouping = Grouping::kMasked, .groups = 4, .expected_rows = 512};
    const Plan plan = plan::plan_swiglu(request, gpu, true).value();
    EXPECT_FALSE(plan.schedule.halves);
    EXPECT_EQ(plan.estimated_us, plan::estimate(plan, gpu).total());
    EXPECT_TRUE(plan::plan_with(plan.choice, request, gpu).value().schedule.halves);
}

TEST(Planner, AMaskWithNoHintIsPlannedAsIfItWereFull) {
    Request request{.m = 96, .n = 2048, .k = 2048, .grouping = Grouping::kMasked, .groups = 32};
    const auto estimate = [&] {
        return plan::plan_with({.tiling = {.warpgroups = 2, .width = 128}}, request, gpu_with(132))
            .value()
            .estimated_us;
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
        const auto meets = [&](const Plan& plan) {
            return plan.config.tiling.m() % request.tile_multiple_m == 0 &&
                   plan.config.tiling.n() % request.tile_multiple_n == 0;
        };
        const std::vector<Plan> unconstrained = plan::ranked_plans(free, gpu);
        const std::vector<Plan> plans = plan::ranked_plans(request, gpu);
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

TEST(Planner, CorrectsWhatTheSweepsCoverAndNothingElse) {
    const Gpu gpu = plan::known_gpu("h200");
    const auto is_corrected = [&](Request request) {
        request.m = 300;
        request.n = 4096;
        request.k = 2048;
        const Plan plan = plan::ranked_plans(request, gpu).front();
        const plan::Workload work = plan::workload_of(plan, gpu);
        return plan.estimated_us != plan::uncorrected_estimate(plan, gpu, work, plan::fitted_constants()).total();
    };
    EXPECT_TRUE(is_corrected({}));
    EXPECT_TRUE(is_corrected({.d = DType::kFP32, .b_row_scales = true}));
    EXPECT_TRUE(is_corrected({.b = DType::kE2M1, .b_row_scales = true, .b_scale_k = 32, .b_packed_scales = true}));
    EXPECT_FALSE(is_corrected({.d = DType::kFP32}));
    EXPECT_FALSE(is_corrected({.sm_limit = 112}));
}

TEST(Planner, EstimatesAreFinitePositiveAndInOrder) {
    for_random_requests(9, [](const Request& request, const Gpu& gpu) {
        const std::vector<Plan> plans = plan::ranked_plans(request, gpu);
        EXPECT_TRUE(std::ranges::is_sorted(plans, {}, &Plan::estimated_us));
        for (const Plan& plan : plans) {
            const plan::Estimate parts = plan::estimate(plan, gpu);
            ASSERT_TRUE(std::isfinite(plan.estimated_us) && plan.estimated_us > 0) << plan.estimated_us << "\n" << plan;
            ASSERT_GE(std::min({parts.fixed, parts.sm, parts.latency, parts.memory, parts.l2, parts.power}), 0) << plan;
        }
    });
}

}  // namespace
}  // namespace gemmsmith::testing
