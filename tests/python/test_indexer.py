"""The attention indexer's results.

Each kernel costs a second to compile, so the tests after the two tables keep to those tables' kernels.
"""

import random
from functools import partial

import pytest
import torch

import gemmsmith
from support.data import BF16, FP8, ExactData, RandomData
from support.indexer import LARGEST, PagedIndexer, UnpagedIndexer, pack_pages, real_rows
from support.limits import each_sm_limit, verify_at_sm_limits
from support.memory import COLUMN_MAJOR, MISALIGNED, ODD_PITCH, PADDED, SPREAD, bits
from support.streams import capture, side_stream, stall, synchronize

SMALLEST = -LARGEST - 1

UNPAGED = {
    "64x128": {},
    "32x128 bf16": {"heads": 32, "dtype": BF16, "weights": BF16},
    "1x16": {"heads": 1, "head_size": 16},
    "8x64": {"heads": 8, "head_size": 64, "weights": torch.float16},
    "16x144 bf16": {"heads": 16, "head_size": 144, "dtype": BF16},
    "20x96": {"heads": 20, "head_size": 96},
    "101x32": {"heads": 101, "head_size": 32},
    "128x256": {"heads": 128, "head_size": 256},
    "fp4 64x128": {"fp4": True},
    "fp4 20x96 bf16": {"fp4": True, "heads": 20, "head_size": 96, "dtype": BF16, "weights": BF16},
    "fp4 101x64": {"fp4": True, "heads": 101, "head_size": 64},
    "fp4 1x32": {"fp4": True, "heads": 1, "head_size": 32},
    "mxfp8 64x128": {"mxfp8": True},
    "mxfp8 20x32 bf16": {"mxfp8": True, "heads": 20, "head_size": 32, "dtype": BF16, "weights": BF16},
}

# The key starts with an MX format or with how FP8 pages load on Hopper, and with next_n.
PAGED = {
    "tma 1 64x128": {"next_n": 1},
    "tma 1 1x16": {"next_n": 1, "heads": 1, "head_size": 16, "page_size": 8},
    "tma 1 128x256 bf16": {"next_n": 1, "heads": 128, "head_size": 256, "page_size": 8, "dtype": BF16},
    "tma 2 64x128": {"next_n": 2, "page_size": 32, "page_padding": 48},
    "tma 2 8x32": {"next_n": 2, "heads": 8, "head_size": 32, "page_size": 16, "weights": torch.float16},
    "tma 3 128x144": {"next_n": 3, "heads": 128, "head_size": 144},
    "tma 4 32x128 bf16": {"next_n": 4, "heads": 32, "page_size": 16, "dtype": BF16, "weights": BF16},
    "tma 5 16x96": {"next_n": 5, "heads": 16, "head_size": 96, "page_size": 256},
    "tma 8 64x128": {"next_n": 8},
    "tma 13 20x64": {"next_n": 13, "heads": 20, "head_size": 64, "page_size": 24},
    "words 1 64x128": {"next_n": 1, "page_size": 2},
    "words 1 16x64": {"next_n": 1, "heads": 16, "head_size": 64, "page_size": 3},
    "words 2 20x16 bf16": {"next_n": 2, "heads": 20, "head_size": 16, "page_size": 1, "dtype": BF16},
    "words 3 64x256": {"next_n": 3, "head_size": 256, "page_size": 100},
    "words 7 8x96": {"next_n": 7, "heads": 8, "head_size": 96, "page_size": 24, "page_padding": 4},
    "words 9 32x144": {"next_n": 9, "heads": 32, "head_size": 144, "cache_offset": 4},
    "fp4 1 64x128": {"fp4": True, "next_n": 1},
    "fp4 2 32x64 bf16": {"fp4": True, "next_n": 2, "heads": 32, "head_size": 64, "page_size": 32, "dtype": BF16},
    "fp4 3 128x96": {"fp4": True, "next_n": 3, "heads": 128, "head_size": 96, "page_size": 3},
    "fp4 9 8x32": {"fp4": True, "next_n": 9, "heads": 8, "head_size": 32, "page_size": 24, "cache_offset": 4},
    "mxfp8 1 32x128 bf16": {"mxfp8": True, "next_n": 1, "heads": 32, "dtype": BF16, "weights": BF16},
    "mxfp8 3 128x96": {"mxfp8": True, "next_n": 3, "heads": 128, "head_size": 96, "page_size": 3},
    "mxfp8 9 8x64": {"mxfp8": True, "next_n": 9, "heads": 8, "head_size": 64, "page_size": 32},
}

KEYS = 2125
# Around the edges of tiles and of the keys, empty, backwards, and far apart within one block of queries.
WINDOWS = [
    *[(0, 1), (0, 63), (0, 64), (0, 65), (1, 2), (15, 17), (63, 129), (64, 128)],
    *[(7, 7), (300, 200), (0, 0), (KEYS, KEYS), (2047, 2049), (KEYS - 1, KEYS), (2100, KEYS + 500), (5, 90)],
    *[(333, 1950), (340, 1951), (777, 778)],
]
LENGTHS = [1, 0, 64, 65, 1700, 63, 0, 257]


def unpaged(device, **options):
    return UnpagedIndexer(device, *zip(*WINDOWS, strict=True), KEYS, **options)


def paged(device, lengths=LENGTHS, columns=1777, **options):
    return PagedIndexer(device, lengths, columns, **options)


def ragged(lengths, next_n):
    """[B, next_n], with the longest of a request at any token, and some zeros."""
    choices = random.Random(0)
    rows = [[length] + [max(0, choices.randint(-length // 4, length)) for _ in range(1, next_n)] for length in lengths]
    return [choices.sample(row, next_n) for row in rows]


def small_paged(device, **options):
    return paged(device, [70, 0, 129, 5], 200, **options)


BOTH_CALLS = pytest.mark.parametrize("make", [unpaged, partial(paged, next_n=2)], ids=["unpaged", "paged"])


@pytest.mark.parametrize("variant", UNPAGED)
def test_unpaged(device, variant):
    verify_at_sm_limits(device, unpaged(device, **UNPAGED[variant]))
    unpaged(device, max_seqlen_k=1617, data=RandomData, **UNPAGED[variant]).verify(ODD_PITCH)


@pytest.mark.parametrize("variant", PAGED)
def test_paged(device, variant):
    options = PAGED[variant]
    verify_at_sm_limits(device, paged(device, **options))
    paged(device, ragged([700, 0, 129], options["next_n"]), 700, clean=False, data=RandomData, **options).verify()


def assert_every_product_is_exact(q, q_scales, keys, key_scales):
    """Each key has one element that is not zero, and each query's second head is minus its first."""
    weights = torch.tensor([1.0, -1.0], device=keys.device).expand(len(q), 2)
    ends = torch.full((len(q),), len(keys), dtype=torch.int32, device=keys.device)
    flat = gemmsmith.fp8_fp4_mqa_logits((q, q_scales), (keys, key_scales), weights, 0 * ends, ends)
    cache = pack_pages(keys[None], key_scales[None]).view(1, len(keys), 1, -1)
    request = q[None], None if q_scales is None else q_scales[None]
    in_a_page = gemmsmith.fp8_fp4_paged_mqa_logits(request, cache, weights, ends[None], 0 * ends[None], None, len(keys))
    expected = real_rows(q, q_scales)[:, 0] @ real_rows(keys, key_scales).T
    is_normal = (expected == 0) | (expected.abs().log2().abs() < 125)
    assert is_normal.float().mean() > 0.6
    for logits in (flat, in_a_page):
        ExactData(keys.device).judge(logits.where(is_normal, 0), expected.where(is_normal, 0))


def test_every_pair_of_fp8_codes(device):
    """NaN's two give unspecified logits, but must spoil no others."""
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    q = torch.stack([codes, codes ^ 0x80], 1)[..., None].repeat(1, 1, 128)
    keys = torch.eye(128, dtype=torch.uint8, device=device).repeat(2, 1) * codes[:, None]
    assert_every_product_is_exact(q.view(FP8), None, keys.view(FP8), torch.ones(256, device=device))


def test_every_pair_of_mxfp8_codes_at_every_place_and_at_large_and_small_scales(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    q = torch.stack([codes, codes ^ 0x80], 1)[..., None].repeat(1, 1, 128)
    keys = torch.eye(128, dtype=torch.uint8, device=device).repeat(2, 1) * codes[:, None]
    exponents = torch.tensor([10, 100, 126, 127, 160, 200, 246], dtype=torch.uint8, device=device)
    words = exponents[(codes[:, None].long() + torch.arange(4, device=device)) % len(exponents)].view(torch.int32)
    assert_every_product_is_exact(q.view(FP8), words.expand(-1, 2), keys.view(FP8), words[:, 0])


def test_every_pair_of_fp4_codes_at_every_place_and_at_extreme_scales(device):
    codes = torch.arange(16, dtype=torch.uint8, device=device)
    exponents = torch.tensor([0, 1, 100, 126, 127, 160, 252], dtype=torch.uint8, device=device)

    def words(count):
        places = torch.arange(count, device=device)[:, None] + torch.arange(4, device=device)
        return exponents[places % len(exponents)].view(torch.int32)

    q = 0x11 * torch.stack([codes, codes ^ 8], 1)[..., None].repeat(len(exponents), 1, 64)
    nibbles = (codes[:, None, None] * torch.eye(128, dtype=torch.uint8, device=device)).flatten(0, 1)
    keys = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8)
    assert_every_product_is_exact(q.view(torch.int8), words(len(q)).expand(-1, 2), keys, words(len(keys))[:, 0])


@pytest.mark.parametrize("page_size", [1, 2, 8, 16, 24, 32, 64, 256])
def test_any_page_size(device, page_size):
    lengths = [page_size - 1, page_size, page_size + 1, 3 * page_size, 2200]
    verify_at_sm_limits(device, paged(device, lengths, 2200, page_size=page_size, clean=False))


@pytest.mark.parametrize(("padding", "offset"), [(16, 0), (4, 0), (0, 4), (8, 8), (0, 16)])
def test_padded_and_shifted_pages(device, padding, offset):
    small_paged(device, page_padding=padding, cache_offset=offset).verify()


@pytest.mark.parametrize("variant", ["64x128", "16x144 bf16"])
def test_compressed_windows_start_at_column_zero(device, variant):
    verify_at_sm_limits(device, unpaged(device, max_seqlen_k=1617, **UNPAGED[variant]))
    UnpagedIndexer(device, [3, 40], [50, 41], 50, max_seqlen_k=300, **UNPAGED[variant]).verify()


@BOTH_CALLS
def test_without_cleaning_only_the_windows_are_written(device, make):
    make(device, clean=False).verify(MISALIGNED)


@pytest.mark.parametrize("layout", [PADDED, ODD_PITCH, MISALIGNED])
def test_logits_may_have_any_row_stride_and_alignment(device, layout):
    unpaged(device, **UNPAGED["16x144 bf16"]).verify(layout)
    small_paged(device).verify(layout)


@pytest.mark.parametrize("layout", [COLUMN_MAJOR, SPREAD, MISALIGNED])
def test_weights_scales_windows_and_tables_may_have_any_strides(device, layout):
    names = ["weights", "kv_scales", "cu_seq_len_k_start", "cu_seq_len_k_end"]
    unpaged(device, layouts=dict.fromkeys(names, layout), **UNPAGED["8x64"]).verify()
    layouts = dict.fromkeys(["weights", "context_lens", "block_table"], layout)
    small_paged(device, page_size=2, layouts=layouts).verify()
    paged(device, ragged([300, 70, 129], 2), 300, weights=BF16, layouts=layouts).verify()
    unpaged(device, layouts={"q_scales": layout, "kv_scales": layout}, **UNPAGED["fp4 20x96 bf16"]).verify()


def test_queries_and_keys_may_be_padded(device):
    unpaged(device, layouts={"q": PADDED, "kv": PADDED}, **UNPAGED["20x96"]).verify()
    small_paged(device, layouts={"q": PADDED}, **PAGED["tma 2 8x32"]).verify()
    unpaged(device, layouts={"q": PADDED, "kv": PADDED}, **UNPAGED["fp4 1x32"]).verify()
    small_paged(device, layouts={"q": PADDED, "q_scales": PADDED}, **PAGED["fp4 9 8x32"]).verify()


def test_heads_may_be_the_outer_dimension(device):
    call = unpaged(device, **UNPAGED["8x64"])
    q = bits(call.q).transpose(0, 1).contiguous().transpose(0, 1).view(call.q.dtype)
    call.run(q=(q, None))
    call.check()


def test_broadcast_inputs(device):
    call = paged(device, [[129, 129]] * 3, 200)
    call.table.copy_(call.table[0].clone())
    call.weights.copy_(call.weights[0].clone())
    call.inputs_changed()
    call.run(
        context_lens=call.lengths[:1, :1].expand_as(call.lengths),
        block_table=call.table[:1].expand_as(call.table),
        weights=call.weights[:1].expand_as(call.weights),
    )
    call.check()


def test_scales_and_windows_may_be_columns(device):
    call = unpaged(device, **UNPAGED["1x16"])
    windows = {"cu_seq_len_k_start": call.starts[:, None], "cu_seq_len_k_end": call.ends[:, None]}
    call.run(kv=[call.kv[0], call.kv[1][:, None]], **windows)
    call.check()


def test_a_single_query_key_and_page(device):
    UnpagedIndexer(device, [0], [1], 1).verify()
    for page_size in (1, 64):
        call = paged(device, [1], 1, page_size=page_size)
        call.run(kv_cache=call.cache[1:2], block_table=torch.zeros_like(call.table))
        call.check()


@pytest.mark.parametrize("variant", ["64x128", "16x144 bf16"])
def test_sanitized_windows_out_of_range_are_clamped(device, variant):
    starts = [SMALLEST, -5, 0, 100, LARGEST, 199, 200, 201, 3, LARGEST, SMALLEST, 150, -1]
    ends = [LARGEST, 70, -1, LARGEST, LARGEST, 201, 300, 0, SMALLEST, SMALLEST, SMALLEST, 200, 1]
    for max_seqlen_k in (0, 65):
        UnpagedIndexer(device, starts, ends, 200, max_seqlen_k=max_seqlen_k, **UNPAGED[variant]).verify()


@pytest.mark.parametrize("variant", ["tma 1 64x128", "tma 13 20x64", "words 1 64x128", "words 7 8x96", "fp4 9 8x32"])
def test_sanitized_lengths_and_pages_out_of_range_are_clamped(device, variant):
    options = PAGED[variant]
    lengths = [LARGEST, -1, 131, SMALLEST, 1000, 7]
    narrow = 128 // options.get("page_size", 64)
    paged(device, lengths, 200, table_width=narrow, **options).verify()

    rows = [[lengths[(request + token) % 6] for token in range(options["next_n"])] for request in range(6)]
    call = paged(device, rows, 130, table_width=3 * narrow, spoils=False, **options)
    for request, page in enumerate([LARGEST, -1, len(call.cache), SMALLEST, 10**6]):
        call.table[request, request % 2 :: 2] = page
    call.inputs_changed()
    call.verify()


@pytest.mark.parametrize("variant", ["tma 1 1x16", "tma 2 8x32", "words 2 20x16 bf16"])
def test_many_short_requests(device, variant):
    choices = random.Random(0)
    requests = 32768 if device.type == "cuda" else 1024
    lengths = [choices.choice([0, 0, 0, 1, 2, 9, 17]) for _ in range(requests)]
    lengths[requests // 2 : requests // 4 * 3] = [0] * (requests // 4)  # so that whole blocks have nothing to do
    call = paged(device, lengths, 17, **PAGED[variant])
    for _ in each_sm_limit(device, (3, 113)):
        call.verify()


def test_nothing_but_empty_windows(device):
    UnpagedIndexer(device, [5] * 50, [5] * 50, 300).verify()
    paged(device, [0] * 50, 300).verify()


@pytest.mark.parametrize("clean", [True, False])
def test_empty_sizes(device, clean):
    UnpagedIndexer(device, [], [], 300, clean=clean).verify()
    UnpagedIndexer(device, [0, 0], [0, 5], 0, clean=clean).verify()
    UnpagedIndexer(device, [0, 0], [0, 5], 0, max_seqlen_k=7).verify()
    paged(device, [], 300, clean=clean).verify()
    paged(device, [3, 0], 300, next_n=0, clean=clean).verify()
    paged(device, [3, 0], 0, clean=clean).verify()
    paged(device, [3, 0], 300, table_width=0, clean=clean).verify()

    without_pages = small_paged(device, clean=clean)
    without_pages.cache = without_pages.cache[:0]
    without_pages.verify()


@pytest.mark.parametrize(("dtype", "strides"), [(torch.float32, (2560, 1792)), (BF16, (2560, 2048))])
def test_every_row_has_storage_for_its_whole_stride(dtype, strides):
    options = {"heads": 1, "head_size": 16, "dtype": dtype}
    results = [unpaged("cpu", **options), unpaged("cpu", max_seqlen_k=1700, **options), paged("cpu", **options)]
    for call, stride in zip(results, [*strides, strides[1]], strict=True):
        logits = call.run()
        assert logits.stride() == (stride, 1)
        assert logits.untyped_storage().nbytes() == len(logits) * stride * dtype.itemsize


def test_the_fp8_names_take_a_bare_q_and_have_the_contracts_defaults(device):
    call = unpaged(device)
    call.logits = gemmsmith.fp8_mqa_logits(call.q, call.kv, call.weights, call.starts, call.ends)
    call.check()
    call = unpaged(device, max_seqlen_k=1617)
    call.logits = gemmsmith.fp8_mqa_logits(call.q, call.kv, call.weights, call.starts, call.ends, False, 1617)
    call.check()
    call = small_paged(device, next_n=2)
    arguments = call.q, call.cache, call.weights, call.lengths, call.table, call.metadata, call.columns
    call.logits = gemmsmith.fp8_paged_mqa_logits(*arguments, clean_logits=True)
    call.check()


@pytest.mark.parametrize("requests", [0, 8192, 12896, 32768])
def test_metadata_for_any_batch(device, requests):
    lengths = torch.ones(requests, 2, dtype=torch.int32, device=device)
    launches = gemmsmith.stats()["launches"]
    for arguments in [(lengths, 64, 132), (lengths[:, 0], 2, 132, lengths[:, 1])]:
        metadata = gemmsmith.get_paged_mqa_logits_metadata(*arguments)
        assert (metadata.shape, metadata.dtype, metadata.device) == ((133, 2), torch.int32, lengths.device)
        assert metadata.is_contiguous()
        assert not metadata.any()
    assert gemmsmith.stats()["launches"] == launches


def test_metadata_and_indices_do_not_change_the_result(device):
    call = small_paged(device)
    garbage = torch.full((67, 2), -LARGEST, dtype=torch.int32, device=device)
    for overrides in [{"schedule_meta": None}, {"schedule_meta": garbage}, {"indices": garbage[:4, 0]}]:
        call.run(**overrides)
        call.check()


@BOTH_CALLS
def test_bits_repeat_at_any_sm_limit(device, make):
    call = make(device, data=RandomData)
    first = bits(call.run()).clone()
    call.check()
    for limit in each_sm_limit(device, (1, 3, 113)):
        for use_pdl in (False, True):
            gemmsmith.set_pdl(use_pdl)
            assert torch.equal(bits(call.run()), first), f"with a limit of {limit} SMs and PDL {use_pdl}"


def test_a_graph_follows_new_windows(device):
    call = UnpagedIndexer(device, [0] * 20, [10] * 20, 900, spoils=False)
    replay = capture(device, call.run)
    steps = torch.arange(20, device=device)
    for starts, ends in [(0 * steps, 900 - steps), (40 * steps, 45 * steps), (steps, steps)]:
        call.starts.copy_(starts)
        call.ends.copy_(ends)
        call.inputs_changed()
        replay()
        call.check()


def test_a_graph_follows_new_lengths_and_pages(device):
    call = paged(device, [1, 2, 3], 900, next_n=2, spoils=False)

    def work():
        call.run(schedule_meta=gemmsmith.get_paged_mqa_logits_metadata(call.lengths, 64, 132))

    replay = capture(device, work)
    for lengths in ([900, 0, 65], [0, 0, 0], [64, 899, 900]):
        call.lengths.copy_(torch.tensor(lengths))
        call.table.copy_(call.table.roll(1, 0))
        call.inputs_changed()
        replay()
        call.check()


def test_work_waits_for_its_inputs_on_the_current_stream(device):
    call = small_paged(device)
    call.verify()
    inputs = [bits(tensor) for tensor in call.inputs.values()]
    copies = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    with side_stream(device)():
        stall(device)
        for tensor, copy in zip(inputs, copies, strict=True):
            tensor.copy_(copy)
        call.run()
    synchronize(device)
    call.check()


def test_several_cpu_threads_share_long_rows():
    UnpagedIndexer("cpu", [0, 2047, 4000], [6200, 4097, 6145], 6200, data=RandomData).verify()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["64x128", "32x128 bf16", "128x256", "fp4 64x128"])
def test_long_windows(variant):
    device = torch.device("cuda")
    queries, keys = 301, 20011
    starts = [query // 100 * 1001 for query in range(queries)]
    call = UnpagedIndexer(device, starts, range(keys - 31 * queries, keys, 31), keys, **UNPAGED[variant])
    verify_at_sm_limits(device, call)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant", ["tma 1 64x128", "tma 2 64x128", "tma 8 64x128", "tma 1 1x16", "words 1 64x128", "fp4 1 64x128"]
)
def test_long_contexts(variant):
    device = torch.device("cuda")
    lengths = [40000, 3, 0, 16384, 33333, 8193] * 4
    verify_at_sm_limits(device, paged(device, lengths, 40000, **PAGED[variant]))


@pytest.fixture
def huge_buffer():
    yield torch.empty(2**32 + 2**24, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [64, 2])
def test_pages_beyond_4_gib(huge_buffer, page_size):
    call = paged("cuda", page_size=page_size)
    page_bytes = call.cache.stride(0)
    pages = len(huge_buffer) // page_bytes
    cache = huge_buffer[: pages * page_bytes].view(pages, *call.cache.shape[1:])
    first = pages - len(call.cache)
    cache[first:] = call.cache
    call.run(kv_cache=cache, block_table=call.table + first)
    call.check()


@pytest.mark.gpu
@BOTH_CALLS
def test_logits_beyond_4_gib(huge_buffer, make):
    call = make("cuda")
    rows = len(call.weights)
    logits = huge_buffer.view(torch.float32).as_strided((rows, call.columns), (2**30 // (rows - 1) + 1, 1))
    call.run_into(logits.fill_(torch.nan))
    call.check()
