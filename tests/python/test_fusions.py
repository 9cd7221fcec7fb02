"""Hopper's fused kernels and its tile counter, on a GPU."""

import pytest
import torch

from support.fusions import CHECKS, PLAN_CHECKS
from support.processes import in_new_process

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize("check", [*CHECKS.values(), *PLAN_CHECKS.values()], ids=[*CHECKS, *PLAN_CHECKS])
def test_fusion(check):
    check(torch.device("cuda"))


def check_some():
    for name in ("linear per channel", "mlp with gpt-oss", "slots through a map"):
        CHECKS[name](torch.device("cuda"))
    PLAN_CHECKS["gather"](torch.device("cuda"), 1)


@pytest.mark.process
def test_check_mode_passes_their_results():
    in_new_process(check_some, environment={"GEMMSMITH_CHECK": 2})
