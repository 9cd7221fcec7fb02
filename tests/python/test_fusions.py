"""Hopper's fused kernels and its tile counter, on a GPU."""

import pytest
import torch

from support.fusions import CHECKS, PLAN_CHECKS

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize("check", [*CHECKS.values(), *PLAN_CHECKS.values()], ids=[*CHECKS, *PLAN_CHECKS])
def test_fusion(check):
    check(torch.device("cuda"))
