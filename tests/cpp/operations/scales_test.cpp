// The C functions for scale layouts, and what they and GEMMs with packed scales launch.
#include "gemmsmith/scales.h"

#include <array>
#include <cstring>
#include <functional>
#include <set>
#include <vector>

#include "backends/cpu/one_lane.h"
#include "kernels/common/schedule/k_groups.h"
#include "kernels/generic/scales/params.h"
#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

using stand_in::record;

constexpr std::array<float, 10> kScales = {1, 2, 4, 8, 16, 0.5, 0.25, 0, -1, 3};

gemmsmith_tensor mn_major(const void* data, gemmsmith_dtype dtype, std::int64_t rows, std::int64_t columns) {
    gemmsmith_tensor tensor = gemmsmith_matrix(data, dtype, GEMMSMITH_CPU, rows, columns);
    tensor.strides[0] = 1;
    EXPECT_EQ(gemmsmith_get_tma_aligned_size(rows, 4, &tensor.strides[1]), GEMMSMITH_OK);
    return tensor;
}

bool is_refused(gemmsmith_status status, const char* text) {
    return status == GEMMSMITH_INVALID_ARGUMENT && std::strstr(gemmsmith_last_error(), text) != nullptr;
}

TEST(Scales, AreTransposedAndPackedIntoTheCallersTensor) {
    const gemmsmith_tensor sf = gemmsmith_matrix(kScales.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 5);
    std::vector<float> floats(18, 7);
    const gemmsmith_tensor transposed = mn_major(floats.data(), GEMMSMITH_FLOAT32, 2, 5);
    ASSERT_EQ(gemmsmith_get_mn_major_tma_aligned_tensor(&sf, &transposed, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(floats, (std::vector<float>{1, 0.5, 7, 7, 2, 0.25, 7, 7, 4, 0, 7, 7, 8, -1, 7, 7, 16, 3}));

    std::vector<u32> words(6, 7);
    const gemmsmith_tensor packed = mn_major(words.data(), GEMMSMITH_INT32, 2, 2);
    const auto pack = gemmsmith_get_mn_major_tma_aligned_packed_ue8m0_tensor;
    ASSERT_EQ(pack(&sf, nullptr, &packed, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(words, (std::vector<u32>{0x8281807f, 0xff007d7e, 7, 7, 0x83, 0xff}));  // -1 and 3 become NaN

    const gemmsmith_tensor narrow = mn_major(words.data(), GEMMSMITH_INT32, 2, 1);
    EXPECT_TRUE(is_refused(pack(&sf, nullptr, &narrow, nullptr), "the result is [2, 2]"));
    EXPECT_TRUE(is_refused(pack(&sf, nullptr, &transposed, nullptr), "out has dtype float32"));
    EXPECT_TRUE(is_refused(pack(&sf, nullptr, nullptr, nullptr), "out is NULL"));
    EXPECT_TRUE(is_refused(gemmsmith_get_mn_major_tma_aligned_tensor(&sf, &sf, nullptr), "overlaps sf"));
}

TEST(Scales, ArePackedByGroup) {
    const std::array<std::int32_t, 2> lengths = {129, 300};
    const std::array<std::int32_t, 2> ends = {33, 64 + 70};
    std::vector<u32> words(4);
    const gemmsmith_tensor sf = gemmsmith_matrix(kScales.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 5, 2);
    const gemmsmith_tensor out = gemmsmith_matrix(words.data(), GEMMSMITH_INT32, GEMMSMITH_CPU, 2, 2);
    const auto pack = [&](const std::int32_t* values, const gemmsmith_k_grouped_packing_options* options) {
        const gemmsmith_tensor layout = gemmsmith_vector(values, GEMMSMITH_INT32, GEMMSMITH_CPU, 2);
        words.assign(words.size(), 7);
        return gemmsmith_get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(&sf, &layout, &out, options, nullptr);
    };
    const std::vector<u32> expected = {0x817f, 0x8280, 0xff7d83, 0xff007e};
    ASSERT_EQ(pack(lengths.data(), nullptr), GEMMSMITH_OK);
    EXPECT_EQ(words, expected);

    gemmsmith_k_grouped_packing_options options{
        .size = sizeof(options), .gran_k = 32, .use_psum_layout = 1, .k_alignment = 64};
    ASSERT_EQ(pack(ends.data(), &options), GEMMSMITH_OK);
    EXPECT_EQ(words, expected);
    options.ks_cpu_count = 2;
    EXPECT_TRUE(is_refused(pack(ends.data(), &options), "ks_cpu is NULL"));
}

// The table that both GPU backends read.
TEST(Scales, ThatArePaddedStartWhereTheirGroupDoes) {
    const std::array<int, 5> ends = {5, 5, 256 + 300, 768, 768 + 40};
    for (const int block_size : {32, 128}) {
        const KLayout layout{.values = ends.data(),
                             .grouping = Grouping::kKEnds,
                             .groups = 5,
                             .alignment = 256,
                             .k = 1024,
                             .blocks = 1024 / block_size,
                             .block_size = block_size,
                             .scale_alignment = 256};
        std::vector<int> lengths;
        for (int group = 0; group < layout.groups; ++group) {
            const KSpan span = k_span_of<cpu::OneLane>(layout, group);
            EXPECT_EQ(span.first_block * block_size, span.first);
            lengths.push_back(span.length);
        }
        EXPECT_EQ(lengths, (std::vector{5, 0, 300, 0, 40}));
    }
}

// The CTA's walks must take each element of the tile's rows and `columns` once, with no bank conflict.
void expect_cover(const ScaleTile& tile, int columns, const std::function<ScaleWalk(int)>& walk_of) {
    std::set<int> offsets;
    for (int step = 0; step < tile.rows() * columns / kScaleThreads; ++step) {
        std::set<std::pair<int, int>> warps_and_banks;
        for (int thread = 0; thread < kScaleThreads; ++thread) {
            const ScaleWalk walk = walk_of(thread);
            const int row = walk.row + step * walk.stride(1, 0);
            const int column = walk.column + step * walk.stride(0, 1);
            ASSERT_TRUE(row < tile.rows() && column < columns);
            ASSERT_EQ(step < walk.steps_within(37, columns - 1), row < 37 && column < columns - 1);
            const int offset = column * tile.pitch() + row;
            offsets.insert(offset);
            warps_and_banks.emplace(thread / 32, offset % 32);
        }
        ASSERT_EQ(warps_and_banks.size(), kScaleThreads);
    }
    EXPECT_EQ(offsets.size(), tile.rows() * columns);
    EXPECT_LT(*offsets.rbegin(), ScaleTile::kPaddedElements);
}

TEST(ScaleTile, IsCoveredByEachKindOfWalk) {
    for (int bits = ScaleTile::kLeastColumnBits; bits <= ScaleTile::kMostColumnBits; ++bits) {
        SCOPED_TRACE(bits);
        const ScaleTile tile{.column_bits = bits};
        expect_cover(tile, tile.columns(), [&](int thread) { return tile.across(thread); });
        expect_cover(tile, tile.columns(), [&](int thread) { return tile.down(thread, bits); });
        expect_cover(tile, tile.columns() / kScalesPerWord, [&](int thread) { return tile.down(thread, bits - 2); });
    }
}

// It has an address of its own but no memory, since the stand-in runs nothing.
gemmsmith_tensor on_gpu(gemmsmith_dtype dtype, std::int64_t rows, std::int64_t columns) {
    static std::uintptr_t address = 0;
    address += std::uintptr_t{1} << 40;
    return gemmsmith_matrix(reinterpret_cast<void*>(address), dtype, 0, rows, columns);
}

ISOLATED_TEST(Scales, EachConversionIsOneLaunchWithinTheSmLimit) {
    const gemmsmith_context context{.size = sizeof(context), .stream = stand_in::create_stream(0)};
    const gemmsmith_tensor sf = on_gpu(GEMMSMITH_FLOAT32, 4096, 56);
    const gemmsmith_tensor floats = on_gpu(GEMMSMITH_FLOAT32, 4096, 56);
    const gemmsmith_tensor words = on_gpu(GEMMSMITH_INT32, 4096, 14);
    const gemmsmith_tensor group_words = on_gpu(GEMMSMITH_INT32, 1027, 56);
    const gemmsmith_tensor layout = gemmsmith_vector(words.data, GEMMSMITH_INT32, 0, 4);
    ASSERT_EQ(gemmsmith_set_num_sms(7), GEMMSMITH_OK);
    gemmsmith_get_mn_major_tma_aligned_tensor(&sf, &floats, &context);
    gemmsmith_get_mn_major_tma_aligned_packed_ue8m0_tensor(&sf, nullptr, &words, &context);
    gemmsmith_get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(&sf, &layout, &group_words, nullptr, &context);

    const std::array names = {"transpose_fp32_scales", "pack_fp32_into_ue8m0", "k_grouped_pack_fp32_into_ue8m0"};
    const std::array sizes = {sizeof(StepParams<TiledConversion>), sizeof(StepParams<TiledConversion>),
                              sizeof(StepParams<GroupPacking>)};
    ASSERT_EQ(record().launches.size(), names.size()) << gemmsmith_last_error();
    for (std::size_t index = 0; index < names.size(); ++index) {
        const stand_in::Launch& launch = record().launches[index];
        EXPECT_EQ(launch.kernel, names.at(index));
        EXPECT_EQ(launch.parameters.size(), sizes.at(index));
        EXPECT_EQ(launch.ctas, 7);
        EXPECT_EQ(launch.stream, context.stream);
    }
}

ISOLATED_TEST(Scales, OfBothOperandsAreUnpackedByOneLaunchIntoTheWorkspace) {
    const gemmsmith_tensor a = on_gpu(GEMMSMITH_FLOAT8_E4M3, 5, 640);
    const gemmsmith_tensor a_words = on_gpu(GEMMSMITH_INT32, 5, 2);
    const gemmsmith_tensor b = on_gpu(GEMMSMITH_FLOAT8_E4M3, 256, 640);
    const gemmsmith_tensor b_words = on_gpu(GEMMSMITH_INT32, 256, 2);
    const gemmsmith_tensor d = on_gpu(GEMMSMITH_BFLOAT16, 5, 256);
    ASSERT_EQ(gemmsmith_fp8_gemm_nt(&a, &a_words, &b, &b_words, &d, nullptr, nullptr), GEMMSMITH_OK)
        << gemmsmith_last_error();

    ASSERT_EQ(record().launches.size(), 2);
    EXPECT_EQ(record().launches[0].kernel, "unpack_ue8m0_scales");
    EXPECT_EQ(record().launches[0].parameters.size(), sizeof(StepParams<Unpacking>));
    ASSERT_EQ(record().allocations.size(), 1);
    EXPECT_EQ(record().allocations[0].bytes, round_up(sizeof(float) * 5 * (8 + 256), 256));
    EXPECT_TRUE(record().allocations[0].freed);
}

}  // namespace
}  // namespace gemmsmith::test
