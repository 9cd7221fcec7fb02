"""The process-wide settings and counters."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemmsmith
from support.dense import FEW_ROWS, DenseGemm
from support.processes import in_new_process


def read_settings():
    return {
        "pdl": gemmsmith.get_pdl(),
        "deterministic": gemmsmith.are_deterministic_algorithms_enabled(),
        "tc_util": gemmsmith.get_tc_util(),
        "mk_alignment_for_contiguous_layout": gemmsmith.get_mk_alignment_for_contiguous_layout(),
    }


@pytest.mark.process
def test_defaults():
    defaults = {"pdl": True, "deterministic": False, "tc_util": 100, "mk_alignment_for_contiguous_layout": 128}
    assert in_new_process(read_settings, environment={"GEMMSMITH_DETERMINISTIC": None}) == defaults


@pytest.mark.process
def test_deterministic_mode_from_the_environment():
    assert in_new_process(read_settings, environment={"GEMMSMITH_DETERMINISTIC": 1})["deterministic"]


def test_deterministic_mode_is_turned_on_and_off():
    for enabled in (True, False):
        gemmsmith.use_deterministic_algorithms(enabled)
        assert gemmsmith.are_deterministic_algorithms_enabled() is enabled


@pytest.mark.parametrize(
    ("name", "value"), [("num_sms", 113), ("pdl", False), ("tc_util", 40), ("mk_alignment_for_contiguous_layout", 64)]
)
def test_setting_is_seen_by_every_thread(name, value):
    if name == "num_sms":
        value = min(value, gemmsmith.get_num_sms())
    getattr(gemmsmith, f"set_{name}")(value)
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(getattr(gemmsmith, f"get_{name}")).result()
    assert seen == value
    assert type(seen) is type(value)


def test_zero_restores_a_default():
    every_sm = gemmsmith.get_num_sms()
    gemmsmith.set_num_sms(1)
    gemmsmith.set_tc_util(1)
    assert (gemmsmith.get_num_sms(), gemmsmith.get_tc_util()) == (1, 1)
    gemmsmith.set_num_sms(0)
    gemmsmith.set_tc_util(0)
    assert (gemmsmith.get_num_sms(), gemmsmith.get_tc_util()) == (every_sm, 100)


@pytest.mark.gpu
def test_sm_limit_is_bounded_by_the_gpu():
    count = torch.cuda.get_device_properties().multi_processor_count
    assert gemmsmith.get_num_sms() == count
    with pytest.raises(RuntimeError, match=rf"set_num_sms: .*{count + 1}.*{count}"):
        gemmsmith.set_num_sms(count + 1)


def test_alignment_has_three_getters_and_a_recommendation():
    gemmsmith.set_mk_alignment_for_contiguous_layout(32)
    assert gemmsmith.get_theoretical_mk_alignment_for_contiguous_layout() == 128
    assert gemmsmith.get_theoretical_mk_alignment_for_contiguous_layout(expected_m=5) == 128
    assert gemmsmith.get_m_alignment_for_contiguous_layout() == 32
    assert gemmsmith.get_k_alignment_for_contiguous_layout() == 32


def test_hints_do_not_change_the_result(device):
    gemmsmith.set_ignore_compile_dims(True)
    gemmsmith.set_tc_util(50)
    gemmsmith.set_block_size_multiple_of([16, 32])
    DenseGemm(device, *FEW_ROWS).verify()


@pytest.mark.parametrize(
    ("call", "value", "error"),
    [
        ("set_num_sms", -1, RuntimeError),
        ("set_num_sms", 2**40, RuntimeError),
        ("set_num_sms", 2**70, TypeError),
        ("set_num_sms", 1.5, TypeError),
        ("set_tc_util", 101, RuntimeError),
        ("set_tc_util", None, TypeError),
        ("set_pdl", "off", TypeError),
        ("use_deterministic_algorithms", "on", TypeError),
        ("set_ignore_compile_dims", None, TypeError),
        ("set_block_size_multiple_of", 0, RuntimeError),
        ("set_block_size_multiple_of", (1, 2, 3), TypeError),
        ("set_mk_alignment_for_contiguous_layout", -128, RuntimeError),
        ("get_theoretical_mk_alignment_for_contiguous_layout", "many", TypeError),
    ],
)
def test_bad_setting_is_named_and_changes_nothing(call, value, error):
    before = read_settings(), gemmsmith.get_num_sms()
    with pytest.raises(error, match=f"^{call}: ") as caught:
        getattr(gemmsmith, call)(value)
    assert str(value) in str(caught.value)
    assert (read_settings(), gemmsmith.get_num_sms()) == before


def test_stats_count_a_warm_call_on_its_own_backend(device):
    gemm = DenseGemm(device, *FEW_ROWS)
    gemm.run()
    before = gemmsmith.stats()
    gemm.run()
    after = gemmsmith.stats()

    assert {"compiled", "loaded"} <= after.keys()
    changes = {name: after[name] - before[name] for name in after if after[name] != before[name]}
    assert changes == {"launches" if device.type == "cuda" else "cpu_calls": 1}
