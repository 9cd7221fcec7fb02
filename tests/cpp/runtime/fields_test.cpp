// The texts that come from a struct's one list of fields.
#include "launch/fields.h"

#include "launch/entry_point.h"
#include "support.h"

namespace gemmsmith::test {

struct Tile {
    int m = 64;
    bool swaps = false;
    GEMMSMITH_FIELDS(m, swaps)
};

struct TileConfig {
    Tile tile;
    DType d = DType::kBF16;
    unsigned char stages = 4;
    GEMMSMITH_FIELDS(tile, d, stages)
};

namespace {

TEST(Fields, AreReadBackFromTheirText) {
    const std::string text = launch::fields_text(TileConfig{.tile = {.m = -8, .swaps = true}, .d = DType::kFP32});
    EXPECT_EQ(text, "tile.m=-8 tile.swaps=1 d=4 stages=4");
    TileConfig config;
    launch::read_fields(text, config);
    EXPECT_EQ(launch::fields_text(config), text);
    launch::read_fields("stages=7", config);
    EXPECT_EQ(launch::fields_text(config), "tile.m=-8 tile.swaps=1 d=4 stages=7");
    expect_error(ErrorKind::kInvalidArgument, {"no field 'm'"}, [&] { launch::read_fields("m=1", config); });
    expect_error(ErrorKind::kInvalidArgument, {"'d' has no value"}, [&] { launch::read_fields("d=", config); });
}

TEST(EntryPoint, DefinesTheConfigWithItsFieldsNamed) {
    const jit::KernelSource source = launch::write_source({.name = "copy",
                                                           .header = "kernels/copy.cuh",
                                                           .definitions = launch::define_config(TileConfig{}),
                                                           .function = "copy_tiles<kConfig>",
                                                           .params = "CopyParams",
                                                           .threads = 128});
    EXPECT_EQ(source.text, R"(#include "kernels/copy.cuh"
using namespace gemmsmith;

constexpr test::TileConfig kConfig{
    .tile = {.m = 64, .swaps = false},
    .d = DType::kBF16,
    .stages = 4};

extern "C" __global__ __launch_bounds__(128)
void copy(const __grid_constant__ CopyParams params) {
    copy_tiles<kConfig>(params);
}
)");
}

}  // namespace
}  // namespace gemmsmith::test
