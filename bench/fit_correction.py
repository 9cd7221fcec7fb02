"""Trains the network of src/backends/sm90/correction.h."""

import numpy as np
import torch
from fit_samples import DOUBT, Batch, Vector
from torch import Tensor
from torch.nn.functional import softsign

from gemmsmith._ffi import native

MEMBERS = 3  # trained apart on a share of the units each. Their mean makes fewer bad picks than any one of them
STEPS = 600
LEARNING_RATE = 0.02
WEIGHT_DECAY = 1e-4
REGRET_WEIGHT = 0.5  # of a slow pick, beside the errors of a GEMM's estimates
OFFSET_WEIGHT = 0.05  # of the error that a GEMM's plans share, which changes no pick
SMALL_ERROR = 0.02  # larger errors count by their size, and not by its square


class Correction(torch.nn.Module):
    def __init__(self, features: Vector, unit_count: int) -> None:
        super().__init__()
        feature_count, _, self._most = native.correction_shape()
        self._centres = torch.tensor(features.mean(axis=0))
        self._spreads = torch.tensor(features.std(axis=0)).clamp(min=0.01)
        self._inputs = torch.nn.Linear(feature_count, unit_count, dtype=torch.float64)
        self._outputs = torch.nn.Linear(unit_count, 1, bias=False, dtype=torch.float64)

    def forward(self, features: Tensor) -> Tensor:
        """The logarithm of the factor."""
        units = softsign(self._inputs((features - self._centres) / self._spreads))
        return self._most * softsign(self._outputs(units)).squeeze(-1)

    def factors(self, features: Vector) -> Vector:
        return self(torch.tensor(features)).detach().exp().numpy()

    def become_mean_of(self, members: list["Correction"]) -> None:
        with torch.no_grad():
            self._inputs.weight.copy_(torch.cat([member._inputs.weight for member in members]))
            self._inputs.bias.copy_(torch.cat([member._inputs.bias for member in members]))
            self._outputs.weight.copy_(torch.cat([member._outputs.weight for member in members], dim=1) / len(members))

    def size(self) -> Tensor:
        return self._inputs.weight.square().sum() + self._outputs.weight.square().sum()

    def initialiser(self) -> str:
        """The fields of CorrectionWeights, which takes its features as they are."""
        inputs = self._inputs.weight / self._spreads
        biases = self._inputs.bias - inputs @ self._centres

        def braced(values: Tensor) -> str:
            return "{" + ", ".join(f"{value:.4f}F" for value in values.tolist()) + "}"

        rows = "".join(f"        {braced(row)},\n" for row in inputs.T)
        return (
            f"    .inputs = {{{{\n{rows}    }}}},\n"
            f"    .biases = {braced(biases)},\n    .outputs = {braced(self._outputs.weight[0])},\n"
        )


def train(batch: Batch, estimates: Vector, features: Vector) -> Correction:
    """`estimates` and `features` are those of all samples."""
    torch.manual_seed(0)
    unit_count = native.correction_shape()[1]
    network = Correction(features[batch.samples], unit_count)
    network.become_mean_of([train_member(batch, estimates, features, unit_count // MEMBERS) for _ in range(MEMBERS)])
    return network


def train_member(batch: Batch, estimates: Vector, features: Vector, unit_count: int) -> Correction:
    network = Correction(features[batch.samples], unit_count)
    inputs = torch.tensor(features[batch.samples])
    uncorrected = estimates[batch.samples]
    errors_before = torch.tensor(np.log(uncorrected / batch.times))
    leads_before = torch.tensor(np.log(uncorrected / batch.least(uncorrected)))
    owners = torch.tensor(batch.owners)
    rivalry = torch.tensor(batch.rivalry)
    losses = torch.tensor(np.log(batch.slowness))

    def means(values: Tensor, weights: Tensor) -> Tensor:
        zeros = values.new_zeros(len(batch.firsts))
        return zeros.index_add(0, owners, values * weights) / zeros.index_add(0, owners, weights)

    def softened(errors: Tensor) -> Tensor:
        return (errors.square() + SMALL_ERROR**2).sqrt()

    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        corrections = network(inputs)
        errors = errors_before + corrections
        offsets = means(errors, rivalry)
        misfits = means(softened(errors - offsets[owners]), rivalry)
        regrets = means(losses, torch.exp(-(leads_before + corrections) / DOUBT))
        loss = (misfits + OFFSET_WEIGHT * softened(offsets) + REGRET_WEIGHT * regrets).mean()
        optimiser.zero_grad()
        (loss + WEIGHT_DECAY * network.size()).backward()
        optimiser.step()
        schedule.step()
    return network
