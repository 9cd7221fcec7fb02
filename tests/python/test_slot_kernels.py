"""The native steps around the GEMMs of an expert layer in training."""

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import native
from gemmsmith._ops.slots import Slots, sort_slots
from gemmsmith._ops.swiglu_training import empty_forms, quantize_slots
from support.slot_kernels import (
    SLOT_CHECKS,
    check_quantizing,
    check_sorting,
    check_swiglu,
    random_matrix,
    random_routing,
)


@pytest.mark.parametrize("name", SLOT_CHECKS)
def test_small_steps(device, name):
    SLOT_CHECKS[name](device)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (0, 2, 3), (5, 3, 8192), (40000, 1, 5), (17001, 8, 300)], ids=str)
def test_sorting(device, sizes):
    check_sorting(device, *sizes)


@pytest.mark.parametrize("form", ["plain", "transposed"])
@pytest.mark.parametrize("top_k", [1, 8])
def test_one_form_alone(device, form, top_k):
    check_quantizing(device, 256, top_k=top_k, **{form: False})


@pytest.mark.parametrize("sms", [0, 2])
def test_a_cta_may_take_many_tiles(device, sms):
    gemmsmith.set_num_sms(sms)
    check_sorting(device, 3000, 2, 40)
    check_quantizing(device, 1416, tokens=300, experts=6)
    check_swiglu(device, 384, 7.0, tokens=300, experts=6)


def test_a_nan_spoils_only_its_own_blocks(device):
    slots = Slots(*sort_slots(*random_routing(device, 9, 1, 1), None, 1))
    matrix = random_matrix(device, 9, 256, 0)
    matrix[1, 200] = torch.nan
    plain, transposed = quantize_slots(matrix, slots, transposed=True)
    assert plain[1][: slots.ends[0]].isnan().nonzero().tolist() == [[1, 1]]
    assert transposed[1][:, 0].isnan().nonzero().tolist() == [[200]]


def test_results_of_another_form_are_refused(device):
    slots = Slots(*sort_slots(*random_routing(device, 9, 2, 3), None, 3))
    matrix = random_matrix(device, 18, 40, 0)
    (data, scales), _ = empty_forms(matrix, slots, plain=True, transposed=False)
    for arguments, words in (
        ((matrix, True, data, scales), "source has shape"),
        ((matrix.float(), False, data, scales), "source has dtype"),
        ((matrix, False, data[1:], scales), "data has shape"),
        ((matrix, False, data.contiguous(), scales), "multiples of 16 bytes"),
    ):
        with pytest.raises(RuntimeError, match=f"^moe: .*{words}"):
            native.quantize_slots(*slots, *arguments, None, None)
