"""`convert` leaves alone the layers whose weight is read by a module above them, and converts the others."""

import functools
from types import SimpleNamespace

import pytest
import torch

from gemmsmith import nn

BATCH = SimpleNamespace(weight=1.0)


def test_a_layer_whose_parent_reads_its_weight_is_left_alone():
    model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.nn.Linear(16, 8))
    report = nn.convert(model.eval()).conversion_report
    assert report.converted == ("1",)
    assert "reads its weight directly" in report.left_alone["0.linear1"]
    with torch.no_grad():
        assert model(torch.randn(1, 3, 16)).isfinite().all()


def multiply_by_weight(layer, x):
    return x @ layer.weight.to(x.dtype).T


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own = torch.nn.Linear(8, 8)
        self.stack = torch.nn.ModuleList([torch.nn.Linear(8, 8)])
        self.block = torch.nn.Module()
        self.block.inner = torch.nn.Linear(8, 8)

    def reset(self):
        self.own.weight.data.zero_()


class ReadsInAHelper(Holder):
    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        return x @ self.own.weight.float()


class ReadsInItsBase(ReadsInAHelper):
    def helper(self, x):
        return super().helper(x)


class ReadsInANamedBase(ReadsInAHelper):
    def helper(self, x):
        return ReadsInAHelper.helper(self, x)


class ReadsInAProperty(Holder):
    @property
    def matrix(self):
        return self.own.weight.float()

    def forward(self, x):
        return x @ self.matrix


class ReadsInAFunction(Holder):
    def forward(self, x):
        return multiply_by_weight(self.own, x)


class ReadsAnItem(Holder):
    def forward(self, x):
        return x @ self.stack[0].weight.float()


class ReadsInALoop(Holder):
    def forward(self, x):
        return sum(x @ layer.weight.float() for layer in self.stack)


class ReadsAGrandchild(Holder):
    def forward(self, x):
        return x @ self.block.inner.weight.float()


class ReadsOnlyTheDevice(Holder):
    def forward(self, x):
        return self.own(x.to(self.own.weight.device))


def without_wraps(function):
    return lambda *arguments: function(*arguments)


class ReadsBehindDecorators(Holder):
    @without_wraps
    @torch.no_grad()
    def forward(self, x):
        return x @ self.matrix

    @functools.cached_property
    def matrix(self):
        return self.own.weight.float()


class ReadsInAStaticMethod(Holder):
    def forward(self, x):
        return self.multiply(self.own, x) + self.block.inner(x)

    @staticmethod
    def multiply(layer, x):
        return x @ layer.weight.float()


class ReadsThroughAProperty(Holder):
    @property
    def layer(self):
        return self.own

    def forward(self, x):
        return x @ self.layer.weight.float()


class ReadsEitherLayer(Holder):
    def forward(self, x):
        y = x @ (self.own if self.training else self.block.inner).weight.float()
        return sum(y * factor for factor in (1, 2))


class ReadsThroughAVariable(Holder):
    def forward(self, x):
        block = self.block
        return self.own(x @ block.inner.weight.float())


class ReadsItsOwnItem(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(8, 8))

    def forward(self, x):
        return x @ self[0].weight.float()


class ReadsOneOfTwoNamesakes(Holder):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.block.inner(x @ self.inner.weight.float())


class ReadsSomethingElse(Holder):
    def forward(self, x):
        return self.block.inner(self.own(x)) * BATCH.weight


class OverridesTheReader(ReadsAGrandchild):
    def forward(self, x):
        return self.block.inner(x)


class Settings(dict):
    __getattr__ = dict.__getitem__


class HasOddAttributes(Holder):
    forward_settings = Settings(factor=2)

    def forward(self, x):
        return self.own(x) * self.forward_settings.factor


@pytest.mark.parametrize(
    ("kind", "read", "verb"),
    [
        (ReadsInAHelper, ["own"], "reads"),
        (ReadsInItsBase, ["own"], "reads"),
        (ReadsInANamedBase, ["own"], "reads"),
        (ReadsInAProperty, ["own"], "reads"),
        (ReadsBehindDecorators, ["own"], "reads"),
        (ReadsAGrandchild, ["block.inner"], "reads"),
        (ReadsOneOfTwoNamesakes, ["inner"], "reads"),
        (ReadsInAFunction, ["own"], "may read"),
        (ReadsInAStaticMethod, ["own"], "may read"),
        (ReadsThroughAProperty, ["own"], "may read"),
        (ReadsThroughAVariable, ["block.inner"], "may read"),
        (ReadsEitherLayer, ["own", "block.inner"], "may read"),
        (ReadsAnItem, ["stack.0"], "may read"),
        (ReadsInALoop, ["stack.0"], "may read"),
        (ReadsItsOwnItem, ["0"], "may read"),
        (ReadsOnlyTheDevice, [], None),
        (ReadsSomethingElse, [], None),
        (OverridesTheReader, [], None),
        (HasOddAttributes, [], None),
    ],
)
def test_just_the_layers_whose_weight_a_forward_pass_reads_are_left_alone(kind, read, verb):
    torch.manual_seed(0)
    model, x = kind(), torch.randn(4, 8)
    expected = model(x)
    report = nn.convert(model).conversion_report
    assert report.left_alone == dict.fromkeys(read, f"{kind.__name__} {verb} its weight directly")
    assert (model(x) - expected).norm() < 0.1 * expected.norm()
