"""gemmsmith.utils. test_quantize.py holds `quantize` to its rule, so the FP8 casts are compared with that."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemmsmith
from gemmsmith import utils
from gemmsmith.testing import assert_bitwise_equal
from support.data import BF16, FP8, RandomData
from support.processes import in_new_process
from support.streams import capture

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def assert_same_pair(pair, expected):
    for tensor, other in zip(pair, expected, strict=True):
        assert tensor.is_contiguous()
        assert_bitwise_equal(tensor, other)


def test_rounding_takes_numbers_and_tensors():
    assert (utils.ceil_div(129, 128), utils.align(129, 128), utils.align(0, 4)) == (2, 256, 0)
    assert utils.align(torch.tensor([0, 1, 4, 5]), 4).tolist() == [0, 4, 4, 8]


@pytest.mark.parametrize("ue8m0", [False, True])
def test_fp8_casts_have_their_blocks(device, ue8m0):
    x = RandomData(device).values((200, 256), BF16).T
    assert_same_pair(utils.per_token_cast_to_fp8(x, ue8m0), gemmsmith.quantize(x, (1, 128), ue8m0=ue8m0))
    assert_same_pair(utils.per_channel_cast_to_fp8(x, ue8m0, 32), gemmsmith.quantize(x, (32, 1), ue8m0=ue8m0))
    assert_same_pair(utils.per_block_cast_to_fp8(x, ue8m0, gran_k=64), gemmsmith.quantize(x, (64, 64), ue8m0=ue8m0))


@pytest.mark.parametrize(
    ("dims", "block", "shape"),
    [((0,), (1, 7), (5,)), ((-1,), (5, 1), (7,)), ((), (5, 7), ()), ((0, 2), (1, 1), (5, 7))],
)
def test_custom_dims_keep_one_scale_for_each_index(device, dims, block, shape):
    x = RandomData(device).values((5, 7), BF16)
    data, scales = gemmsmith.quantize(x, block)
    assert_same_pair(utils.per_custom_dims_cast_to_fp8(x[:, None], dims, False), (data[:, None], scales.view(shape)))


def test_ceil_to_ue8m0_is_exact_and_bounded(device):
    x = torch.tensor([0, 1e-45, -3, 4, 2.0**100 * (1 + 2**-23), 3e38, torch.inf], device=device)
    assert utils.ceil_to_ue8m0(x).tolist() == [2.0**-126, 2.0**-126, 4, 4, 2.0**101, 2.0**127, 2.0**127]


def test_packing_puts_the_first_scale_in_the_lowest_byte(device):
    scales = torch.tensor([[1, 2], [0, 0.5], [4, 2.0**-126], [0.5, 2.0**127]], device=device).T
    packed = utils.pack_ue8m0_to_int(scales)
    assert (packed.dtype, packed.tolist()) == (torch.int32, [[0x7E81007F], [0xFE017E80 - 2**32]])
    assert_bitwise_equal(utils.unpack_ue8m0_from_int(packed), scales)
    assert_bitwise_equal(utils.unpack_ue8m0_from_int(packed.T), scales.reshape(1, 8))
    assert utils.unpack_ue8m0_from_int(utils.pack_ue8m0_to_int(scales[:0])).shape == (0, 4)


def test_packed_casts_can_be_captured(device):
    x = RandomData(device).values((3, 256), BF16)
    data, scales = utils.per_token_cast_to_fp8(x, True, 32)
    results = []
    capture(
        device,
        lambda: results.extend([*utils.per_token_cast_to_fp8(x, True, 32, True), utils.pack_ue8m0_to_int(scales)]),
    )()
    assert_same_pair((results[0], utils.unpack_ue8m0_from_int(results[1])), (data, scales))
    assert_bitwise_equal(results[2], results[1])


def test_fp4_rounds_ties_to_the_even_code_and_has_no_negative_zero(device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device=device)
    above = torch.nextafter(ties, ties.new_tensor(6))
    data, scales = utils.per_token_cast_to_fp4(torch.stack([ties, -ties, above]), False)
    assert scales.tolist() == [[1], [1], [1]]
    assert data.dtype == torch.int8
    assert data.view(torch.uint8).tolist() == [
        [0x20, 0x42, 0x64, 0x76],
        [0xA0, 0xCA, 0xEC, 0xFE],
        [0x21, 0x43, 0x65, 0x77],
    ]


def test_every_fp4_code_is_decoded(device):
    codes = torch.arange(16, dtype=torch.uint8, device=device)
    values = utils.cast_back_from_fp4(
        (codes[0::2] | codes[1::2] << 4).view(torch.int8)[None], torch.ones(1, 1, device=device)
    )
    assert_bitwise_equal(values, torch.tensor([[*E2M1, 0, *(-value for value in E2M1[1:])]], device=device))


def test_fp4_with_partial_blocks_packed_scales_and_a_transpose(device):
    x = RandomData(device).values((6, 150), BF16) * 100
    data, scales = utils.per_token_cast_to_fp4(x, True, 32)
    same_data, packed = utils.per_token_cast_to_fp4(x, True, 32, use_packed_ue8m0=True)
    assert_same_pair(
        (same_data, utils.unpack_ue8m0_from_int(packed)), (data, torch.cat([scales, scales[:, :3] ** 0], 1))
    )

    values = utils.cast_back_from_fp4(data, scales, 32)
    assert ((values - x).abs() <= scales.repeat_interleave(32, 1)[:, :150]).all()  # half the widest step
    assert_bitwise_equal(utils.cast_back_from_fp4(data, packed, 32, True), values)

    transpose = utils.transpose_packed_fp4(data)
    assert transpose.is_contiguous()
    ones = torch.ones(150, 2, device=device)
    assert_bitwise_equal(utils.cast_back_from_fp4(transpose, ones), utils.cast_back_from_fp4(data, ones[:6]).T)


def test_casts_keep_deepgemms_floor(device):
    x = torch.full((128, 128), 1e-7, device=device)
    floor = torch.tensor(1e-4)
    for cast in (utils.per_token_cast_to_fp8, utils.per_channel_cast_to_fp8, utils.per_block_cast_to_fp8):
        assert (cast(x, False)[1].cpu() == floor / 448).all()
    assert (utils.per_custom_dims_cast_to_fp8(x, (0,), False)[1].cpu() == floor / 448).all()
    assert (utils.per_token_cast_to_fp4(x, False)[1].cpu() == floor / 6).all()


def test_fp8_with_padded_packed_scales_is_cast_back(device):
    x = RandomData(device).values((5, 300), BF16) * 100
    data, scales = utils.per_token_cast_to_fp8(x, True)
    words = utils.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True)[1]
    assert_bitwise_equal(utils.unpack_ue8m0_from_int(words), torch.cat([scales, scales[:, :1] ** 0], 1))
    expected = data.float() * scales.repeat_interleave(128, 1)[:, :300]
    assert_bitwise_equal(utils.cast_back_from_fp8(data, scales), expected)
    assert_bitwise_equal(utils.cast_back_from_fp8(data, words, use_packed_ue8m0=True), expected)


def test_ue4m3_scales_are_rounded_and_packed(device):
    scales = utils.cast_to_ue4m3(torch.tensor([[1.06, 2.0**-9, 2.0**-10, 1000]], device=device))
    assert (scales.dtype, scales.tolist()) == (torch.float32, [[1, 2.0**-9, 0, 448]])
    words = utils.pack_ue4m3_to_int(scales)
    assert (words.dtype, words.tolist()) == (torch.int32, [[0x7E000138]])
    assert_bitwise_equal(utils.unpack_ue4m3_from_int(words), scales)

    many = utils.cast_to_ue4m3(RandomData(device).values((2, 12, 8), torch.float32).abs())
    transformed = utils.transform_ue4m3_sf_into_required_layout(many, 12)
    assert transformed.stride() == (24, 1, 12)
    assert_bitwise_equal(transformed, utils.pack_ue4m3_to_int(many))


def test_nvfp4_has_e4m3_scales_and_no_floor(device):
    x = torch.zeros(1, 48, device=device)
    x[0, :4] = torch.tensor([12.5, -7, 1.5, 0.4])  # 12.5 / 6 rounds down to 2, so the first value saturates
    x[0, 16] = 1e-3  # whose scale rounds to 0
    x[0, 32] = torch.inf
    data, scales = utils.per_token_cast_to_nvfp4(x)
    assert scales[0, :2].tolist() == [2, 0]
    assert scales[0, 2].isnan()
    assert data.view(torch.uint8).tolist() == [[0xE7, 0x02] + [0] * 22]
    words = utils.per_token_cast_to_nvfp4(x, use_packed_ue4m3=True)[1]
    assert words.tolist() == [[0x387F0040]]


def test_a_captured_packer_gives_nan_for_what_it_cannot_hold(device, monkeypatch):
    monkeypatch.setattr(utils.math, "_can_read", lambda _: False)
    scales = torch.tensor([1, 3.1, -1.01, 2], device=device)
    assert utils.pack_ue8m0_to_int(scales).view(torch.uint8).tolist() == [127, 255, 255, 128]
    assert utils.unpack_ue4m3_from_int(utils.pack_ue4m3_to_int(scales)).isnan().tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("per_token_cast_to_fp8", (torch.ones(4), False), "matrix"),
        ("per_token_cast_to_nvfp4", (torch.ones(2, 3),), "two columns"),
        ("cast_back_from_fp8", (torch.ones(2, 128), torch.ones(2, 1)), "FP8"),
        ("cast_back_from_fp8", (torch.ones(2, 256).to(FP8), torch.ones(2, 1)), r"\[2, 2\]"),
        ("cast_back_from_fp8", (torch.ones(2, 128).to(FP8), torch.full((2, 4), 2.0)), "gran_k"),
        ("cast_back_from_fp4", (torch.ones(2, 128, dtype=torch.int8), torch.full((2, 8), 2.0)), "gran_k"),
        ("pack_ue4m3_to_int", (torch.full((4,), 1.01),), "cast_to_ue4m3"),
        ("pack_ue4m3_to_int", (torch.ones(6),), "multiple of 4"),
        ("unpack_ue4m3_from_int", (torch.ones(4),), "int32"),
        ("transform_ue4m3_sf_into_required_layout", (torch.ones(4, 4), 8), "mn is 8"),
        ("transform_ue4m3_sf_into_required_layout", (torch.full((4, 4), 500.0), 4), "cast_to_ue4m3"),
        ("per_block_cast_to_fp8", (torch.ones(4, 4), False, 0), "gran_k is 0"),
        ("per_channel_cast_to_fp8", (torch.ones(100, 4), False), "multiple of gran_k"),
        ("per_custom_dims_cast_to_fp8", (torch.ones(4, 4), (2,), False), "dims is"),
        ("per_token_cast_to_fp4", (torch.ones(2, 3), False), "two columns"),
        ("per_token_cast_to_fp4", (torch.ones(2, 4), False, 128, True), "use_ue8m0"),
        ("cast_back_from_fp4", (torch.ones(2, 128, dtype=torch.int8), torch.ones(2, 1)), r"\[2, 2\]"),
        ("transpose_packed_fp4", (torch.ones(3, 4, dtype=torch.int8),), "two rows"),
        ("transpose_packed_fp4", (torch.ones(2, 4),), "int8"),
        ("pack_ue8m0_to_int", (torch.full((4,), 3.0),), "power of two"),
        ("pack_ue8m0_to_int", (torch.full((4,), -1.0),), "power of two"),
        ("pack_ue8m0_to_int", (torch.ones(6),), "multiple of 4"),
        ("unpack_ue8m0_from_int", (torch.ones(4),), "int32"),
        ("init_dist", (2, 2), "local_rank is 2"),
    ],
)
def test_bad_input_is_an_assertion_error(name, arguments, message):
    with pytest.raises(AssertionError, match=f"^{name}: .*{message}"):
        getattr(utils, name)(*arguments)


def test_dist_print_works_alone(capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    utils.dist.dist_print("every rank")
    utils.dist.dist_print("the first", once_in_node=True)
    assert capsys.readouterr().out == "every rank\n"


def gather_as_a_node():
    rank, world_size, group = utils.init_dist(0, 1)
    joined = utils.uneven_all_gather(torch.full((2, 1 + 2 * rank), rank, dtype=BF16), 1, group)
    nothing = utils.uneven_all_gather(torch.ones(0, 3))
    utils.dist.dist_print()
    torch.distributed.destroy_process_group()
    return rank, world_size, joined.tolist(), list(nothing.shape)


@pytest.mark.process
def test_two_nodes_gather_tensors_of_different_sizes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": 2}

    def run_node(node):
        return in_new_process(gather_as_a_node, environment=shared | {"RANK": node, "CUDA_VISIBLE_DEVICES": ""})

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(run_node, range(2)))
    assert results == [(rank, 2, [[0, 1, 1, 1]] * 2, [0, 3]) for rank in range(2)]
