"""What the attention indexer refuses, and what GEMMSMITH_CHECK says of bad values on the device."""

import pytest
import torch

import gemmsmith
from support.data import E5M2, FP8, RandomData
from support.foreign import ForeignTensor, on_device
from support.indexer import LARGEST, PagedIndexer, UnpagedIndexer
from support.memory import MISALIGNED, ODD_PITCH, SPREAD, Arena, is_poisoned
from support.processes import in_new_process
from support.refusals import assert_call_refused
from support.streams import capture


def unpaged(device="cpu", **options):
    return UnpagedIndexer(device, [0, 5, 9], [70, 6, 100], 90, 8, 64, **options)


def paged(device="cpu", lengths=((30, 31), (0, 40), (1, 2)), **options):
    return PagedIndexer(device, lengths, 50, 8, 32, 16, **options)


def unpaged_fp4():
    return unpaged(fp4=True)


def paged_fp4():
    return paged(fp4=True)


def laid_out(tensor, layout):
    return Arena("cpu").input("", tensor, layout)


def queries(*shape):
    return {"q": (torch.zeros(shape).to(torch.float8_e4m3fn), None)}


# Each has the words of the message, and a function from a good call to the arguments that spoil it.
SHARED_MISTAKES = [
    (["q", "FP4", "no scales"], lambda call: {"q": (call.q.view(torch.int8), None)}),
    (["q's scale tensor", "MXFP8", "(q, None)"], lambda call: {"q": (call.q, call.q[..., 0].float())}),
    (["q", "float8_e5m2", "float8_e4m3fn"], lambda call: {"q": (call.q.view(E5M2), None)}),
    (["q", "H, D]"], lambda call: {"q": (call.q.flatten(), None)}),
    (["q", "129 heads", "128"], lambda call: queries(*call.q.shape[:-2], 129, 32)),
    (["q", "0 heads"], lambda call: queries(*call.q.shape[:-2], 0, 32)),
    (["q", "head size of 24", "16"], lambda call: queries(*call.q.shape[:-1], 24)),
    (["q", "head size of 272", "256"], lambda call: queries(*call.q.shape[:-1], 272)),
    (["q starts at", "16", "copy"], lambda call: {"q": (laid_out(call.q, MISALIGNED), None)}),
    (["q has strides", "16", "copy"], lambda call: {"q": (laid_out(call.q, ODD_PITCH), None)}),
    (["q has strides", "last stride"], lambda call: {"q": (laid_out(call.q, SPREAD), None)}),
    (["q has strides", "positive"], lambda call: {"q": (call.q[:1].expand_as(call.q), None)}),
    (["weights", "needs"], lambda call: {"weights": call.weights.T}),
    (["weights", "int32"], lambda call: {"weights": call.weights.int()}),
    (["weights", "float64"], lambda call: {"weights": call.weights.double()}),
    (["weights", "cuda:0", "cpu"], lambda call: {"weights": on_device(call.weights, "cuda")}),
    (["weights", "meta"], lambda call: {"weights": call.weights.to("meta")}),
    (["logits_dtype", "torch.float16"], lambda call: {"logits_dtype": torch.float16}),
]
UNPAGED_MISTAKES = [
    (["kv", "FP4"], lambda call: {"kv": (call.kv[0].view(torch.int8), call.kv[1])}),
    (["kv", "[L, D]"], lambda call: {"kv": (call.kv[0].flatten(), call.kv[1])}),
    (["kv", "[90, 32]", "head size"], lambda call: {"kv": (call.kv[0][:, :32], call.kv[1])}),
    (["kv starts at", "16"], lambda call: {"kv": (laid_out(call.kv[0], MISALIGNED), call.kv[1])}),
    (["kv has strides", "[65, 1]"], lambda call: {"kv": (laid_out(call.kv[0], ODD_PITCH), call.kv[1])}),
    (["kv's scale tensor", "[89]", "90 entries"], lambda call: {"kv": (call.kv[0], call.kv[1][1:])}),
    (["kv's scale tensor", "bfloat16"], lambda call: {"kv": (call.kv[0], call.kv[1].bfloat16())}),
    (["kv's scale tensor", "q has no scales"], lambda call: {"kv": (call.kv[0], call.kv[1].int())}),
    (["kv's scale tensor", "q has scales"], lambda call: {"q": (call.q, call.weights.int())}),
    (["q", "head size of 48 in MXFP8", "32"], lambda call: {"q": (call.q[..., :48], call.weights.int())}),
    (["cu_seq_len_k_start", "[2]", "3 entries"], lambda call: {"cu_seq_len_k_start": call.starts[1:]}),
    (["cu_seq_len_k_end", "int64"], lambda call: {"cu_seq_len_k_end": call.ends.long()}),
    (["cu_seq_len_k_end", "cuda:0"], lambda call: {"cu_seq_len_k_end": on_device(call.ends, "cuda")}),
    (["max_seqlen_k is -1"], lambda call: {"max_seqlen_k": -1}),
    (["max_seqlen_k is 1099511627776"], lambda call: {"max_seqlen_k": 2**40}),
    (["max_seqlen_k is 95", "clean_logits"], lambda call: {"max_seqlen_k": 95}),
]
PAGED_MISTAKES = [
    (["q", "flatten"], lambda call: {"q": (queries(3, 3, 8, 32)["q"][0][:, :2], None)}),
    (["kv_cache", "[pages, block_kv, 1, D + 4]"], lambda call: {"kv_cache": call.cache[:, :, 0]}),
    (["kv_cache", "[pages, block_kv, 1, 36]"], lambda call: {"kv_cache": call.cache[..., :32]}),
    (["kv_cache", "block_kv at least 1"], lambda call: {"kv_cache": call.cache[:, :0]}),
    (["kv_cache", "uint8"], lambda call: {"kv_cache": call.cache.view(torch.int8)}),
    (["kv_cache", "contiguous"], lambda call: {"kv_cache": call.cache[:, ::2]}),
    (["kv_cache", "at least 576"], lambda call: {"kv_cache": call.cache[:1].expand_as(call.cache)}),
    (["kv_cache", "578", "multiple of 4"], lambda call: {"kv_cache": paged(page_padding=2).cache}),
    (["kv_cache starts at", "multiple of 4"], lambda call: {"kv_cache": paged(cache_offset=2).cache}),
    (["context_lens", "[3, 1]", "[3, 2] or [3]"], lambda call: {"context_lens": call.lengths[:, :1]}),
    (["context_lens", "[6]"], lambda call: {"context_lens": call.lengths.flatten()}),
    (["context_lens", "float32"], lambda call: {"context_lens": call.lengths.float()}),
    (["block_table", "[2, 4]", "3 requests"], lambda call: {"block_table": call.table[1:]}),
    (["block_table", "cuda:0"], lambda call: {"block_table": on_device(call.table, "cuda")}),
    (["schedule_meta", "[3, 4]"], lambda call: {"schedule_meta": call.table}),
    (["schedule_meta", "float32"], lambda call: {"schedule_meta": call.metadata.float()}),
    (["max_context_len is -1"], lambda call: {"max_context_len": -1}),
    (["indices", "[2]", "3 entries"], lambda call: {"indices": call.lengths[0]}),
]
FP4_MISTAKES = [
    (["q's scale tensor", "float32", "int32"], lambda call: {"q": (call.q, call.q_scales.float())}),
    (["q's scale tensor", "H]"], lambda call: {"q": (call.q, call.q_scales[..., None])}),
    (["q's scale tensor", "needs"], lambda call: {"q": (call.q, call.q_scales[..., 1:])}),
    (["q's scale tensor", "cuda:0"], lambda call: {"q": (call.q, on_device(call.q_scales, "cuda"))}),
    (["q", "head size of 16 in FP4", "32"], lambda call: {"q": (call.q[..., :8], call.q_scales)}),
    (["q", "in FP4", "128"], lambda call: {"q": (torch.cat([call.q] * 5, -1), call.q_scales)}),
]
UNPAGED_FP4_MISTAKES = [
    (["kv", "float8_e4m3fn", "int8"], lambda call: {"kv": (call.kv[0].view(FP8), call.kv[1])}),
    (["kv's scale tensor", "float32", "int32"], lambda call: {"kv": (call.kv[0], call.kv[1].float())}),
]
PAGED_FP4_MISTAKES = [
    (["kv_cache", "[pages, block_kv, 1, 20]", "FP4"], lambda call: {"kv_cache": paged().cache}),
    (["q's scale tensor", "flatten"], lambda call: {"q": (call.q, call.q_scales.repeat(1, 2, 1)[:, :2])}),
]
SHARED_WRONG_TYPES = [
    (["q's scales", "tensor"], lambda call: {"q": (call.q, 1.0)}),
    (["q", "(q, None)"], lambda call: {"q": call.q}),
    (["q", "PyTorch tensor"], lambda call: {"q": (ForeignTensor(call.q), None)}),
    (["weights", "None"], lambda call: {"weights": None}),
    (["clean_logits", "True or False"], lambda call: {"clean_logits": "yes"}),
    (["logits_dtype", "dtype"], lambda call: {"logits_dtype": "float32"}),
]
UNPAGED_WRONG_TYPES = [
    (["kv", "pair"], lambda call: {"kv": call.kv[0]}),
    (["kv's scales", "None"], lambda call: {"kv": (call.kv[0], None)}),
    (["cu_seq_len_k_start", "list"], lambda call: {"cu_seq_len_k_start": [0, 0, 0]}),
    (["max_seqlen_k", "integer"], lambda call: {"max_seqlen_k": 2.5}),
    (["max_seqlen_k", "None"], lambda call: {"max_seqlen_k": None}),
]
PAGED_WRONG_TYPES = [
    (["block_table", "None"], lambda call: {"block_table": None}),
    (["schedule_meta", "tensor"], lambda call: {"schedule_meta": 132}),
    (["max_context_len", "integer"], lambda call: {"max_context_len": call.lengths.max()}),
]


@pytest.mark.parametrize(
    ("make", "error", "words", "spoil"),
    [
        pytest.param(make, error, words, spoil, id=f"{make.__name__}: {', '.join(words)}")
        for make, error, mistakes in [
            (unpaged, RuntimeError, SHARED_MISTAKES + UNPAGED_MISTAKES),
            (paged, RuntimeError, SHARED_MISTAKES + PAGED_MISTAKES),
            (unpaged_fp4, RuntimeError, FP4_MISTAKES + UNPAGED_FP4_MISTAKES),
            (paged_fp4, RuntimeError, FP4_MISTAKES + PAGED_FP4_MISTAKES),
            (unpaged, TypeError, SHARED_WRONG_TYPES + UNPAGED_WRONG_TYPES),
            (paged, TypeError, SHARED_WRONG_TYPES + PAGED_WRONG_TYPES),
        ]
        for words, spoil in mistakes
    ],
)
def test_bad_argument(make, error, words, spoil):
    call = make()
    overrides = spoil(call)
    assert_call_refused(call.name, error, words, lambda: call.run(**overrides))
    call.verify()


@pytest.mark.parametrize(
    ("error", "words", "overrides"),
    [
        (RuntimeError, ["context_lens", "[B, next_n]"], {"context_lens": torch.zeros(2, 2, 2, dtype=torch.int32)}),
        (RuntimeError, ["context_lens", "int64"], {"context_lens": torch.zeros(2, dtype=torch.int64)}),
        (RuntimeError, ["block_kv is 0"], {"block_kv": 0}),
        (RuntimeError, ["num_sms is -1"], {"num_sms": -1}),
        (RuntimeError, ["indices", "2 entries"], {"indices": torch.zeros(3, dtype=torch.int32)}),
        (TypeError, ["context_lens", "list"], {"context_lens": [1, 2]}),
        (TypeError, ["num_sms", "None"], {"num_sms": None}),
    ],
)
def test_bad_argument_for_metadata(error, words, overrides):
    arguments = {"context_lens": torch.zeros(2, dtype=torch.int32), "block_kv": 64, "num_sms": 132} | overrides
    function = gemmsmith.get_paged_mqa_logits_metadata
    assert_call_refused(function.__name__, error, words, lambda: function(**arguments))


def refusal_of(call, name, index, value):
    """The message for one bad entry. The call must write nothing, and work once the entry is put back."""
    tensor = call.inputs[name]
    good = tensor[index].item()
    tensor[index] = value
    logits = call.guarded_logits()
    message = "no error"
    try:
        call.run_into(logits)
    except RuntimeError as error:
        message = str(error)
    assert is_poisoned(logits), f"{name} with {value} at {index}: {message}"
    tensor[index] = good
    call.verify()
    return message


def check_values_and_results(device):
    flat = unpaged(device, layouts={"cu_seq_len_k_end": SPREAD})
    pages = paged(device, layouts={"block_table": SPREAD})
    for call, name, index, value, reason in [
        (flat, "cu_seq_len_k_start", (1,), -1, "negative"),
        (flat, "cu_seq_len_k_end", (2,), -7, "negative"),
        (unpaged(device, max_seqlen_k=81), "cu_seq_len_k_end", (0,), 82, "at least 82"),
        (pages, "context_lens", (2, 0), -1, "from 0 to 50"),
        (pages, "context_lens", (1, 1), 51, "max_context_len"),
        (paged(device, [9, 32], next_n=2, table_width=2), "context_lens", (1,), 33, "block_table"),
        (pages, "block_table", (1, 2), len(pages.cache), "a page of kv_cache"),
        (pages, "block_table", (0, 0), -LARGEST, "a page of kv_cache"),
    ]:
        message = refusal_of(call, name, index, value)
        assert message.startswith(f"{call.name}: {name}{list(index)} is {value}, "), message
        assert reason in message, message

    UnpagedIndexer(device, [0, 30, 9], [700, 6, 900], 800, 128, 256, data=RandomData).verify()
    PagedIndexer(device, [700, 0, 1], 800, 32, next_n=4, dtype=torch.bfloat16, data=RandomData).verify()
    unpaged(device, fp4=True).verify()
    paged(device, fp4=True).verify()
    paged(device, [0, 0], next_n=2, table_width=0).verify()
    capture(device, pages.run)()  # nothing can be read back during a capture, which must still succeed
    pages.check()


@pytest.mark.process
def test_check_mode_names_bad_values_and_passes_right_results(device):
    in_new_process(check_values_and_results, device, environment={"GEMMSMITH_CHECK": 2})
