"""Weights in 8 bits: whole numbers up to 127, times a unit for each output. They are stored with 128 added."""

import torch
from torch import Tensor


def as_integers(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix (in, out) as integers (out, in) and their units."""
    units = matrix.abs().amax(0).clamp_(min=1e-30) / 127
    return (matrix / units).round_().add_(128).to(torch.uint8).T.contiguous(), units


def round_to_8_bits(matrix: Tensor) -> Tensor:
    """The nearest matrix that `as_integers` holds exactly."""
    integers, units = as_integers(matrix)
    return (integers.T - 128.0) * units
