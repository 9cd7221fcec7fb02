"""The indexer's logits for chosen blocks of keys."""

import re

import pytest
import torch

from support.data import BF16, RandomData
from support.dropin import deep_gemm
from support.foreign import on_device
from support.indexer import LARGEST, WILD_PAGES, PagedIndexer, UnpagedIndexer
from support.limits import verify_at_sm_limits
from support.memory import COLUMN_MAJOR, MISALIGNED, ODD_PITCH, SPREAD, Arena, bits
from support.processes import in_new_process
from support.refusals import assert_call_refused
from support.sparse_indexer import SparseIndexer
from support.streams import capture

SMALLEST = -LARGEST - 1
KEYS = 900
# Shorter and longer than the blocks cover, with partial last blocks, empty, backwards and past the last key.
WINDOWS = [(0, 1), (3, 900), (16, 48), (7, 7), (300, 200), (37, 170), (893, 2000), (250, 777)]
LENGTHS = [1, 0, 64, 65, 700, 131, 300]

MXFP8 = {"mxfp8": True, "heads": 32, "weights": BF16}
MXFP4 = {"fp4": True, "heads": 32, "weights": BF16}
# The operands, the blocks of a row and the keys of a block. With `make`, that is every kernel.
VARIANTS = {
    "mxfp8 8": (MXFP8, 60, 8),
    "mxfp8 16": (MXFP8 | {"heads": 4, "head_size": 96}, 7, 16),
    "fp4 8": (MXFP4 | {"heads": 20, "head_size": 32, "weights": torch.float32}, 5, 8),
    "fp4 16": (MXFP4, 28, 16),
}


def unpaged(device="cpu", operands=MXFP8, blocks=12, size=8, windows=WINDOWS, sparse=None, **options):
    starts, ends = ([window[side] for window in windows] for side in (0, 1))
    dense = UnpagedIndexer(device, starts, ends, options.pop("keys", KEYS), **operands, **options)
    return SparseIndexer(dense, blocks, size, **sparse or {})


def paged(device="cpu", operands=MXFP8, blocks=12, size=8, lengths=LENGTHS, sparse=None, **options):
    return SparseIndexer(PagedIndexer(device, lengths, 768, **operands, **options), blocks, size, **sparse or {})


BOTH_CALLS = pytest.mark.parametrize("make", [unpaged, paged])


@BOTH_CALLS
@pytest.mark.parametrize("variant", VARIANTS)
def test_chosen_blocks(device, make, variant):
    verify_at_sm_limits(device, make(device, *VARIANTS[variant]))


def test_aligned_starts(device):
    windows = [(start // 8 * 8, end) for start, end in WINDOWS]
    unpaged(device, windows=windows, sparse={"unaligned": False}).verify()


@pytest.mark.parametrize(("page_size", "padding"), [(8, 0), (24, 4), (128, 512)])
def test_any_page_of_whole_blocks(device, page_size, padding):
    paged(device, page_size=page_size, page_padding=padding).verify()


@BOTH_CALLS
def test_the_bits_are_those_of_the_dense_call(device, make):
    call = make(device, blocks=113, data=RandomData, dtype=BF16)
    call.run()
    dense, (_, inside) = call.dense.run(), call.dense.expected()
    for sparse_row, dense_row, window in zip(call.logits, dense, inside, strict=True):
        assert torch.equal(bits(sparse_row[: int(window.sum())]), bits(dense_row[window]))


@pytest.mark.parametrize("layout", [COLUMN_MAJOR, SPREAD], ids=repr)
def test_integer_inputs_may_have_any_strides(device, layout):
    windows = dict.fromkeys(["cu_seq_len_k_start", "cu_seq_len_k_end", "kv_scales"], SPREAD)
    unpaged(device, layouts=windows, sparse={"layout": layout}).verify(ODD_PITCH)
    paged(device, layouts={"context_lens": SPREAD, "block_table": layout}, sparse={"layout": layout}).verify(MISALIGNED)


@BOTH_CALLS
def test_indices_may_repeat_and_come_in_any_order(device, make):
    call = make(device)
    call.indices[1] = call.indices[1].flip(0)
    call.indices[4:, 6:] = call.indices[4:, 5:6]
    call.dense.inputs_changed()
    call.verify()


@BOTH_CALLS
def test_metadata_may_be_copied_and_have_spare_rows(device, make):
    call = make(device)
    call.resolve()
    call.metadata = call.metadata.repeat(2)
    call.score()
    call.check()


def test_empty_sizes(device):
    for call in [
        unpaged(device, windows=[]),
        unpaged(device, blocks=0),
        unpaged(device, keys=0),
        paged(device, lengths=[]),
        paged(device, blocks=0),
        paged(device, table_width=0),
    ]:
        call.verify()
    call = paged(device)
    call.resolve()
    call.score(kv_cache=call.dense.cache[:0])
    assert call.logits.shape == (len(LENGTHS), 96)


@pytest.mark.parametrize("variant", ["mxfp8 8", "fp4 16"])
def test_sanitized_values_out_of_range_are_clamped(device, variant):
    windows = [(SMALLEST, LARGEST), (-5, 70), (0, -1), (LARGEST, LARGEST), (899, LARGEST), (101, 500), (3, SMALLEST)]
    flat = unpaged(device, *VARIANTS[variant], windows=windows, spoils=False)
    misaligned = unpaged(device, *VARIANTS[variant], sparse={"unaligned": False}, spoils=False)
    pages = paged(device, *VARIANTS[variant], lengths=[LARGEST, -1, 131, SMALLEST, 1000, 700], spoils=False)
    for request, page in enumerate([*WILD_PAGES, len(pages.dense.cache), -1]):
        pages.dense.table[request, request % 2 :: 2] = page
    for call in (flat, misaligned, pages):
        for column, index in enumerate([LARGEST, -1, SMALLEST, 10**6]):
            call.indices[:, 2 * column] = index
        call.dense.inputs_changed()
        call.verify()


@BOTH_CALLS
@pytest.mark.parametrize("word", [LARGEST, SMALLEST, -1, 10**6, KEYS - 1])
def test_sanitized_metadata_of_any_words_reads_only_keys(device, make, word):
    """The guards around the keys are NaN scales, which no key has."""
    call = make(device, spoils=False)
    call.resolve()
    words = torch.full_like(call.metadata.view(torch.int32), word).view(len(call.indices), -1)
    words[::2, 0] = LARGEST
    call.metadata = Arena(device).input("metadata", words.flatten().view(torch.uint8))
    call.score_between_guards()
    assert call.logits[::2].isfinite().all()


@BOTH_CALLS
def test_a_graph_follows_new_lengths_and_indices(device, make):
    call = make(device, spoils=False)
    call.verify()
    replay = capture(device, call.run)
    ends = call.dense.lengths if call.is_paged else call.dense.ends
    ends.copy_(ends.roll(1))
    call.indices.copy_(call.choose(1))
    call.dense.inputs_changed()
    replay()
    call.check()


@BOTH_CALLS
def test_the_drop_in_takes_the_arguments_by_position(device, make):
    call = make(device, *VARIANTS["fp4 16"])
    resolving = call.metadata_arguments()
    if call.is_paged:
        resolving["indices"] = torch.arange(len(LENGTHS), dtype=torch.int32, device=device)
    call.metadata = getattr(deep_gemm, call.metadata_name)(*resolving.values())
    call.logits = getattr(deep_gemm, call.name)(*call.arguments().values())
    call.check()


# Each has the words of the message, and a function from a good call to the arguments that spoil it.
METADATA_MISTAKES = [
    (["sparse_kv_block_indices", "int64"], lambda call: {"sparse_kv_block_indices": call.indices.long()}),
    (["sparse_kv_block_indices", "[12]"], lambda call: {"sparse_kv_block_indices": call.indices[0]}),
    (["sparse_kv_block_indices", "[2, 12]"], lambda call: {"sparse_kv_block_indices": call.indices[:2]}),
    (["1073741824"], lambda call: {"sparse_kv_block_indices": call.indices[:, :1].expand(-1, 2**30)}),
    (["qk_dtype is torch.bfloat16"], lambda call: {"qk_dtype": BF16}),
    (["sparse_block_kv is 0", "8 or 16"], lambda call: {"sparse_block_kv": 0}),
]
UNPAGED_METADATA_MISTAKES = [
    (["num_kv_tokens is -1"], lambda call: {"num_kv_tokens": -1}),
    (["cu_seq_len_k_end", "cuda:0"], lambda call: {"cu_seq_len_k_end": on_device(call.dense.ends, "cuda")}),
]
PAGED_METADATA_MISTAKES = [
    (["page_kv is 20", "sparse_block_kv"], lambda call: {"page_kv": 20}),
    (["page_kv is 0"], lambda call: {"page_kv": 0}),
    (["block_table", "[1, 12]", "each query"], lambda call: {"block_table": call.dense.table[:1]}),
    (["indices", "7 entries"], lambda call: {"indices": call.dense.lengths[1:]}),
]
LOGITS_MISTAKES = [
    (["q has no scales", "MXFP8"], lambda call: {"q": (call.dense.q, None)}),
    (["metadata", "int32"], lambda call: {"metadata": call.metadata.view(torch.int32)}),
    (["metadata", "60 for each"], lambda call: {"metadata": call.metadata[60:]}),
    (["metadata", "contiguous"], lambda call: {"metadata": call.metadata.repeat(2)[::2]}),
    (["metadata", "multiple of 4"], lambda call: {"metadata": Arena("cpu").input("", call.metadata, MISALIGNED)}),
    (["metadata", "num_max_sparse_blocks is 8"], lambda call: {"num_max_sparse_blocks": 8}),
    (["metadata", "num_max_sparse_blocks is 16000000"], lambda call: {"num_max_sparse_blocks": 16_000_000}),
    (["num_max_sparse_blocks is -1"], lambda call: {"num_max_sparse_blocks": -1}),
    (["sparse_block_kv is 32"], lambda call: {"sparse_block_kv": 32}),
    (["weights", "needs"], lambda call: {"weights": call.dense.weights[1:]}),
]
UNPAGED_MISTAKES = [(["kv's scale tensor", "MXFP8"], lambda call: {"kv": (call.dense.kv[0], call.dense.kv[1].float())})]
PAGED_MISTAKES = [(["kv_cache", "whole blocks"], lambda call: {"kv_cache": paged(page_size=12).dense.cache})]
METADATA_WRONG_TYPES = [
    (["qk_dtype", "dtype"], lambda call: {"qk_dtype": "int8"}),
    (["sparse_kv_block_indices", "None"], lambda call: {"sparse_kv_block_indices": None}),
]
LOGITS_WRONG_TYPES = [
    (["q", "pair"], lambda call: {"q": call.dense.q}),
    (["metadata", "None"], lambda call: {"metadata": None}),
    (["num_max_sparse_blocks", "integer"], lambda call: {"num_max_sparse_blocks": 12.0}),
]


@BOTH_CALLS
def test_bad_arguments(make):
    call = make()
    call.resolve()
    resolving, scoring = (call.metadata_name, call.resolve), (call.name, call.score)
    for (name, work), error, mistakes in [
        (resolving, RuntimeError, METADATA_MISTAKES),
        (resolving, RuntimeError, PAGED_METADATA_MISTAKES if call.is_paged else UNPAGED_METADATA_MISTAKES),
        (resolving, TypeError, METADATA_WRONG_TYPES),
        (scoring, RuntimeError, LOGITS_MISTAKES + (PAGED_MISTAKES if call.is_paged else UNPAGED_MISTAKES)),
        (scoring, TypeError, LOGITS_WRONG_TYPES),
    ]:
        for words, spoil in mistakes:
            assert_call_refused(name, error, words, lambda work=work, spoil=spoil: work(**spoil(call)))
    call.verify()


def check_values_and_results(device):
    flat, pages = unpaged(device, sparse={"layout": SPREAD}), paged(device, MXFP4, 28, 16)
    count = len(pages.dense.cache)
    for call, tensor, index, value, message in [
        (flat, flat.dense.starts, 1, -1, "cu_seq_len_k_start[1] is -1"),
        (flat, flat.indices, (2, 3), 6, "sparse_kv_block_indices[2, 3] is 6, but must be a block that the query sees"),
        (flat, flat.indices, (2, 0), 1, "from 2 to 5"),
        (pages, pages.indices, (3, 4), -1, "sparse_kv_block_indices[3, 4] is -1"),
        (pages, pages.dense.lengths, 2, 769, "context_lens[2] is 769"),
        (pages, pages.dense.table, (3, 1), -1, "block_table[3, 1] is -1"),
        (pages, pages.dense.table, (3, 1), count, f"block 4 of query 3 in page {count}"),
    ]:
        good = tensor[index].item()
        tensor[index] = value
        with pytest.raises(RuntimeError, match=re.escape(message)):
            call.run()
        tensor[index] = good
        call.verify()

    with pytest.raises(RuntimeError, match=r"cu_seq_len_k_start\[1\] is 3, .* use_unaligned_ks"):
        flat.resolve(use_unaligned_ks=False)
    with pytest.raises(RuntimeError, match="but kv has 500 keys"):
        flat.score(kv=tuple(part[:500] for part in flat.dense.kv))
    with pytest.raises(RuntimeError, match="row 0 was not made for this call"):
        flat.score(sparse_block_kv=16)
    pages.resolve(page_kv=128)
    with pytest.raises(RuntimeError, match="in pages of 64"):
        pages.score()

    for make in (unpaged, paged):
        random = make(device, data=RandomData)
        random.run()
        random.dense.verify()
    paged(device, lengths=[0, 0], table_width=0).verify()
    unpaged(device, blocks=0).verify()
    capture(device, pages.run)()  # nothing can be read back during a capture, which must still succeed
    pages.check()


@pytest.mark.process
def test_check_mode_names_bad_values_and_passes_right_results(device):
    in_new_process(check_values_and_results, device, environment={"GEMMSMITH_CHECK": 2})
