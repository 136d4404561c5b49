"""Muon: momentum, made nearly orthogonal, so that a matrix learns about equally fast in all its directions."""

import torch
from torch import Tensor

from hotloop.model.config import ModelConfig
from hotloop.model.parameters import Parameters
from hotloop.ops.protocol import Update

_BETA = 0.95
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # Keller Jordan's: steep at zero, at the price of ending only near 1


def flops_per_step(config: ModelConfig) -> int:
    return _ITERATIONS * 60 * config.layers * config.width**3


class Muon:
    def __init__(self, parameters: Parameters, momentum: Tensor) -> None:
        self.parameters, self.momentum = parameters, momentum
        self._polynomial = momentum.new_tensor(_POLYNOMIAL)
        self._powers = momentum.new_tensor([-0.5, -1.5, -2.5])

    def orthogonalise(self, x: Tensor) -> Tensor:
        """Newton-Schulz on a stack: x <- p(x x.T) x takes singular values below 1 towards 1. Overwrites `x`."""
        ops, (count, rows, columns) = self.parameters.ops, x.shape
        wide = rows <= columns  # the Gram matrix is taken on the short side
        gram, spare = x.new_empty(count, min(rows, columns), min(rows, columns)), torch.empty_like(x)
        coefficients = self._polynomial.repeat(count, 1)
        for iteration in range(_ITERATIONS):
            ops.batched_matmul(*((x, x.mT) if wide else (x.mT, x)), gram)
            if iteration:
                factor = ops.quadratic(gram, coefficients)
            else:  # x should start with length 1. The trace is its squared length, so the coefficients divide that out
                trace = gram.diagonal(dim1=1, dim2=2).sum(1, dtype=coefficients.dtype).clamp_(min=1e-14)
                factor = ops.quadratic(gram, coefficients * trace[:, None] ** self._powers)
            ops.batched_matmul(*((factor, x) if wide else (x, factor)), spare)
            x, spare = spare, x
        return x

    def apply(self, update: Update) -> None:
        p = self.parameters
        for name in p.matrix_names:
            weight = p.stack(name)
            layers, rows, columns = weight.master.shape
            direction = p.ops.context.empty(rows, layers, columns, dtype=p.ops.dtype).transpose(0, 1)
            p.ops.nesterov(weight, p.stacked(self.momentum, name), _BETA, update, direction)
            # Queries, keys and values are three matrices. With all layers side by side, they are evenly spaced.
            part = columns // 3 if name == "attn.c_attn" else columns
            direction = _recut(self.orthogonalise(_recut(direction, part)), columns)
            p.ops.descend(weight, direction, max(1, part / rows) ** 0.5, update)


def _recut(stack: Tensor, columns: int) -> Tensor:
    """Matrices that lie side by side in memory, cut into ones of another width."""
    return stack.transpose(0, 1).view(stack.shape[1], -1, columns).transpose(0, 1)
