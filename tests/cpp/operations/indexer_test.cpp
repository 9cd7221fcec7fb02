// The indexer through the C library, and GEMMSMITH_CHECK's reading of a GPU's memory.
#include "gemmsmith/indexer.h"

#include <array>
#include <string>
#include <vector>

#include "backends/cpu/indexer.h"
#include "dispatch/verify/checked_run.h"
#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

using Logits = std::array<float, 6>;

constexpr int kSize = 16;  // of a head
constexpr float kOld = 7;
constexpr float kCleaned = cpu::kCleanedLogit;
constexpr Logits kUntouched = {kOld, kOld, kOld, kOld, kOld, kOld};

// Two queries of two heads, and three keys. Only the first element of each is not zero:
//
//     heads (1, -1) with weights (1, 10)      keys   2, -1, 4
//     heads (2, 1) with weights (3, -1)       scales 1,  2, 0.5
struct Case {
    struct Page {
        std::array<std::uint8_t, kSize> key;
        float scale;
    };

    alignas(16) std::array<std::array<std::uint8_t, kSize>, 4> q = {{{0x38}, {0xB8}, {0x40}, {0x38}}};
    alignas(16) std::array<std::array<std::uint8_t, kSize>, 3> kv = {{{0x40}, {0xB8}, {0x48}}};
    std::array<float, 3> scales = {1, 2, 0.5};
    std::array<Page, 3> pages = {{{kv[2], scales[2]}, {kv[0], scales[0]}, {kv[1], scales[1]}}};
    std::array<float, 4> weights = {1, 10, 3, -1};
    std::array<int, 2> starts = {0, 1};
    std::array<int, 2> ends = {2, 3};
    std::array<int, 3> table = {1, 2, 0};
    Logits logits = kUntouched;
    gemmsmith_mqa_logits_options options{.size = sizeof(options)};

    static gemmsmith_tensor view(const void* data, gemmsmith_dtype dtype, std::initializer_list<std::int64_t> shape) {
        gemmsmith_tensor tensor{
            .data = const_cast<void*>(data), .dtype = dtype, .device = GEMMSMITH_CPU, .rank = std::ssize(shape)};
        std::int64_t stride = 1;
        for (std::int64_t dimension = tensor.rank - 1; dimension >= 0; --dimension) {
            tensor.shape[dimension] = shape.begin()[dimension];
            tensor.strides[dimension] = stride;
            stride *= tensor.shape[dimension];
        }
        return tensor;
    }

    gemmsmith_tensor output(std::int64_t columns = 3) { return view(&logits, GEMMSMITH_FLOAT32, {2, columns}); }

    gemmsmith_status unpaged(const gemmsmith_tensor& result) {
        const std::array in = {view(&q, GEMMSMITH_FLOAT8_E4M3, {2, 2, kSize}),
                               view(&kv, GEMMSMITH_FLOAT8_E4M3, {3, kSize}),
                               view(&scales, GEMMSMITH_FLOAT32, {3}),
                               view(&weights, GEMMSMITH_FLOAT32, {2, 2}),
                               view(&starts, GEMMSMITH_INT32, {2}),
                               view(&ends, GEMMSMITH_INT32, {2})};
        return gemmsmith_fp8_mqa_logits(&in[0], &in[1], &in[2], &in[3], &in[4], &in[5], &result, &options, nullptr);
    }

    gemmsmith_status paged(const gemmsmith_tensor& result) {
        const std::array in = {view(&q, GEMMSMITH_FLOAT8_E4M3, {1, 2, 2, kSize}),
                               view(&pages, GEMMSMITH_UINT8, {3, 1, 1, sizeof(Page)}),
                               view(&weights, GEMMSMITH_FLOAT32, {2, 2}), view(&ends[1], GEMMSMITH_INT32, {1}),
                               view(&table, GEMMSMITH_INT32, {1, 3})};
        return gemmsmith_fp8_paged_mqa_logits(&in[0], &in[1], &in[2], &in[3], &in[4], &result, &options, nullptr);
    }

    IndexerProblem paged_problem(Device device) {
        return {.call = "test_logits",
                .device = device,
                .heads = 2,
                .head_size = kSize,
                .windows = {.ends = &ends[1], .tokens = 2, .keys = 3, .longest = 3, .causal = true},
                .queries = {&q, DType::kE4M3, kSize, 1, std::int64_t{2} * kSize},
                .weights = {&weights, DType::kFP32, 2, 1},
                .keys = Pages{&pages, sizeof(Page), 3, 1, {&table, DType::kInt32, 3, 1}},
                .logits = {&logits, DType::kFP32, 3, 1},
                .columns = 3,
                .cleans = true};
    }
};

TEST(Indexer, Unpaged) {
    Case call;
    ASSERT_EQ(call.unpaged(call.output()), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(call.logits, (Logits{2, 20, kOld, kOld, 0, 10}));

    call.options.clean_logits = 1;
    ASSERT_EQ(call.unpaged(call.output()), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(call.logits, (Logits{2, 20, kCleaned, kCleaned, 0, 10}));

    Case compressed;
    compressed.options.max_seqlen_k = 2;
    ASSERT_EQ(compressed.unpaged(compressed.output(2)), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(compressed.logits, (Logits{2, 20, 0, 10, kOld, kOld}));
}

// One query of one head, (2, 0, ...) times 2. Key j is (1, 0, ...) times 2^j, and each page has 8.
TEST(Indexer, Sparse) {
    constexpr int kMxSize = 32;
    constexpr int kBlock = 8;
    using Row = std::array<std::uint8_t, kMxSize>;
    struct Page {
        std::array<Row, kBlock> keys;
        std::array<int, kBlock> scales;
    };
    alignas(16) const Row q = {0x40};
    alignas(16) std::array<Row, 16> keys{};
    std::array<int, 16> scales{};
    std::array<Page, 2> pages{};
    for (int key = 0; key < std::ssize(keys); ++key) {
        Page& page = pages.at(1 - key / kBlock);
        keys.at(key) = page.keys.at(key % kBlock) = {0x38};
        scales.at(key) = page.scales.at(key % kBlock) = 127 + key;
    }
    const int q_scale = 128;
    const float weight = 1;
    const int start = 1;
    const int end = 11;
    const int index = 1;
    const std::array table = {1, 0};

    std::int64_t bytes = 0;
    ASSERT_EQ(gemmsmith_get_sparse_mqa_logits_metadata_size(1, 1, &bytes), GEMMSMITH_OK);
    std::vector<int> words(bytes / sizeof(int));
    std::array<float, kBlock> logits{};
    const gemmsmith_tensor metadata = Case::view(words.data(), GEMMSMITH_UINT8, {bytes});
    const gemmsmith_tensor out = Case::view(&logits, GEMMSMITH_FLOAT32, {1, kBlock});
    const gemmsmith_tensor weights = Case::view(&weight, GEMMSMITH_FLOAT32, {1, 1});
    const gemmsmith_tensor ends = Case::view(&end, GEMMSMITH_INT32, {1});
    const gemmsmith_tensor indices = Case::view(&index, GEMMSMITH_INT32, {1, 1});

    const std::array flat = {Case::view(&q, GEMMSMITH_FLOAT8_E4M3, {1, 1, kMxSize}),
                             Case::view(&q_scale, GEMMSMITH_INT32, {1, 1}),
                             Case::view(&keys, GEMMSMITH_FLOAT8_E4M3, {16, kMxSize}),
                             Case::view(&scales, GEMMSMITH_INT32, {16}), Case::view(&start, GEMMSMITH_INT32, {1})};
    ASSERT_EQ(gemmsmith_get_sparse_mqa_logits_metadata(&flat[4], &ends, 16, &indices, kBlock, 1, &metadata, nullptr),
              GEMMSMITH_OK)
        << gemmsmith_last_error();
    ASSERT_EQ(gemmsmith_fp8_fp4_sparse_mqa_logits(&flat[0], &flat[1], &flat[2], &flat[3], &weights, &metadata, 1,
                                                  kBlock, &out, nullptr),
              GEMMSMITH_OK)
        << gemmsmith_last_error();
    EXPECT_EQ(logits, (std::array<float, kBlock>{4 << 9, 4 << 10}));

    const std::array paged = {
        Case::view(&q, GEMMSMITH_FLOAT8_E4M3, {1, 1, 1, kMxSize}), Case::view(&q_scale, GEMMSMITH_INT32, {1, 1, 1}),
        Case::view(&pages, GEMMSMITH_UINT8, {2, kBlock, 1, kMxSize + 4}), Case::view(&table, GEMMSMITH_INT32, {1, 2})};
    ASSERT_EQ(
        gemmsmith_get_paged_sparse_mqa_logits_metadata(&ends, &paged[3], kBlock, &indices, kBlock, &metadata, nullptr),
        GEMMSMITH_OK)
        << gemmsmith_last_error();
    const auto run = [&](const gemmsmith_tensor* q_scales) {
        return gemmsmith_fp8_fp4_paged_sparse_mqa_logits(&paged[0], q_scales, &paged[2], &weights, &metadata, 1, kBlock,
                                                         &out, nullptr);
    };
    EXPECT_EQ(run(nullptr), GEMMSMITH_INVALID_ARGUMENT);
    ASSERT_EQ(run(&paged[1]), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(logits, (std::array<float, kBlock>{4 << 8, 4 << 9, 4 << 10}));
}

// Read as FP4, the heads are (1.5, -1.5) and (2, 1.5), and the keys 2, -1.5 and 2 before their scales.
TEST(Indexer, Fp4) {
    Case call;
    const std::array q_exponents = {127, 127, 127, 127};
    const std::array key_exponents = {127, 128, 126};
    const std::array in = {Case::view(&call.q, GEMMSMITH_INT8, {2, 2, kSize}),
                           Case::view(&call.kv, GEMMSMITH_INT8, {3, kSize}),
                           Case::view(&key_exponents, GEMMSMITH_INT32, {3}),
                           Case::view(&call.weights, GEMMSMITH_FLOAT32, {2, 2}),
                           Case::view(&call.starts, GEMMSMITH_INT32, {2}),
                           Case::view(&call.ends, GEMMSMITH_INT32, {2}),
                           call.output()};
    const auto run = [&] {
        return gemmsmith_fp8_mqa_logits(&in[0], &in[1], &in[2], &in[3], &in[4], &in[5], &in[6], &call.options, nullptr);
    };
    EXPECT_EQ(run(), GEMMSMITH_INVALID_ARGUMENT);
    const gemmsmith_tensor q_scales = Case::view(&q_exponents, GEMMSMITH_INT32, {2, 2});
    call.options.q_scales = &q_scales;
    ASSERT_EQ(run(), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(call.logits, (Logits{3, 45, kOld, kOld, 0, 4.5}));
}

TEST(Indexer, Paged) {
    Case call;
    call.options.clean_logits = 1;
    ASSERT_EQ(call.paged(call.output()), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(call.logits, (Logits{2, 20, kCleaned, 10, 0, 10}));
}

TEST(Indexer, RefusesBadLogitsAndOptions) {
    Case call;
    const auto expect_refusal = [&](gemmsmith_status status, const char* words) {
        EXPECT_EQ(status, GEMMSMITH_INVALID_ARGUMENT);
        EXPECT_NE(std::string(gemmsmith_last_error()).find(words), std::string::npos) << gemmsmith_last_error();
        EXPECT_EQ(call.logits, kUntouched);
    };
    expect_refusal(call.unpaged(call.output(2)), "logits has shape [2, 2], but the other arguments need [2, 3]");
    expect_refusal(call.paged(Case::view(&call.logits, GEMMSMITH_FLOAT32, {6})), "logits has shape [6]");
    expect_refusal(call.paged(Case::view(&call.logits, GEMMSMITH_FLOAT16, {2, 3})), "logits has dtype float16");
    expect_refusal(call.paged(Case::view(&call.pages, GEMMSMITH_FLOAT32, {2, 3})), "overlaps kv_cache");
    gemmsmith_tensor folded = call.output();
    folded.strides[0] = 2;
    expect_refusal(call.unpaged(folded), "overlaps itself");

    call.options.max_seqlen_k = 3;
    expect_refusal(call.paged(call.output()), "fp8_paged_mqa_logits: max_seqlen_k was given");
    call.options.indices = &folded;
    expect_refusal(call.unpaged(call.output()), "fp8_mqa_logits: indices was given");
}

ISOLATED_TEST(Indexer, CheckModeReadsThroughTheDriver) {
    Case call;
    const IndexerProblem problem = call.paged_problem({.kind = Device::Kind::kCuda, .ordinal = 1});
    const CallContext context{.stream = stand_in::create_stream(1)};
    const auto check = [&] { dispatch::run_checked(problem, context, CheckLevel::kResults, [](auto&, auto&) {}); };
    cpu::compute_logits(problem);
    check();
    EXPECT_GT(stand_in::record().calls["cuStreamSynchronize"], 0);

    call.logits[5] = 11;
    expect_error(ErrorKind::kInternal, {"test_logits: ", "found 11", "row 1, column 2", "computes 10"}, check);
    call.logits[2] = 0;
    expect_error(ErrorKind::kInternal, {"found 0", "row 0, column 2", "computes -inf"}, check);
    call.table[2] = 3;
    expect_error(ErrorKind::kInvalidArgument, {"block_table[0, 2] is 3"}, check);
}

}  // namespace
}  // namespace gemmsmith::test
