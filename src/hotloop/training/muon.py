"""Muon: momentum, made nearly orthogonal, so that a matrix learns about equally fast in all its directions."""

import torch
from torch import Tensor

from hotloop.model.config import ModelConfig
from hotloop.ops.protocol import Ops, Update, Weight

_BETA = 0.95
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # Keller Jordan's: steep at zero, at the price of ending only near 1


def flops_per_step(config: ModelConfig) -> int:
    return _ITERATIONS * config.layers * config.width**2 * (28 * config.width + 8 * config.mlp_width)


class Muon:
    def __init__(self, ops: Ops, wide: torch.dtype) -> None:
        self._polynomial = torch.tensor(_POLYNOMIAL, dtype=wide, device=ops.context.device)
        self._powers = self._polynomial.new_tensor([-0.5, -1.5, -2.5])
        self._dtype = wide if ops.dtype == torch.float16 else ops.dtype  # squared gradients are too small for fp16

    def orthogonalise(self, ops: Ops, x: Tensor) -> Tensor:
        """Newton-Schulz on a stack: x <- p(x x.T) x takes singular values below 1 towards 1. Overwrites `x`."""
        count, rows, columns = x.shape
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

    def descend(self, ops: Ops, weight: Weight, momentum: Tensor, parts: int, update: Update) -> None:
        """Each matrix of the stack is really `parts` side by side, as queries, keys and values are."""
        layers, rows, columns = weight.master.shape
        direction = ops.context.empty(rows, layers, columns, dtype=self._dtype).transpose(0, 1)
        ops.nesterov(weight, momentum, _BETA, update, direction)
        # With all layers side by side too, the parts are evenly spaced.
        direction = _recut(self.orthogonalise(ops, _recut(direction, columns // parts)), columns)
        ops.descend(weight, direction, max(1, columns / parts / rows) ** 0.5, update)


def _recut(stack: Tensor, columns: int) -> Tensor:
    """Matrices that lie side by side in memory, cut into ones of another width."""
    return stack.transpose(0, 1).view(stack.shape[1], -1, columns).transpose(0, 1)
