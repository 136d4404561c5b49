"""A matrix in 8-bit floats, in the form that the tensor cores want."""

from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from hotloop.runtime.context import Context

FORWARD = torch.float8_e4m3fn  # activations and weights: three bits of mantissa
BACKWARD = torch.float8_e5m2  # gradients: two, and a wider range

# A scale is four float32 on the device, in this order. Both factors are powers of two.
INVERSE = 0  # stored values times this are the true ones
FACTOR = 1
PEAK = 2  # the largest true magnitude that was written in this step
REFERENCE = 3  # the magnitude for which the factor was chosen


@dataclass(frozen=True)
class Fp8:
    """Kept in two layouts: products need an operand dense along the summed axis, and training sums along both."""

    rows: Tensor  # (..., m, n)
    flipped: Tensor  # (..., n, m)
    scale: Tensor  # (..., 4)

    @classmethod
    def empty(cls, context: Context, rows: int, columns: int, scale: Tensor, dtype: torch.dtype) -> "Fp8":
        return cls(context.empty(rows, columns, dtype=dtype), context.empty(columns, rows, dtype=dtype), scale)

    @property
    def T(self) -> "Fp8":
        return Fp8(self.flipped, self.rows, self.scale)

    @property
    def shape(self) -> torch.Size:
        return self.rows.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "Fp8":
        return Fp8(self.rows[rows], self.flipped[:, rows], self.scale)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The true values. Exact even in bfloat16."""
        return (self.rows.float() * self.scale[..., INVERSE, None, None]).to(dtype)


Operand = Tensor | Fp8  # what a matrix product reads


@overload
def parts(x: Operand) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
@overload
def parts(x: None) -> tuple[None, None, None]: ...
def parts(x: Operand | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Rows, flipped copy and scale. A 16-bit matrix has only the first."""
    return (x.rows, x.flipped, x.scale) if isinstance(x, Fp8) else (x, None, None)


def narrowed(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Fp8:
    """In plain PyTorch, what the kernels do as they write a result: note the peak, scale, saturate, round."""
    scale[..., PEAK] = torch.fmax(scale[..., PEAK], x.abs().amax((-2, -1)).float())
    limit = torch.finfo(dtype).max
    rows = (x.float() * scale[..., FACTOR, None, None]).clamp(-limit, limit).to(dtype)
    return Fp8(rows, rows.mT, scale)


def fixed_scale(factor: float, device: torch.device) -> Tensor:
    return torch.tensor([1 / factor, factor, 0, 0], device=device)


def probability_scale(weight: Tensor) -> Tensor:
    """A scale for values up to 1, stored as BACKWARD, that are to count `weight` times. It needs no history."""
    scale = weight.new_full((4,), 2.0**15, dtype=torch.float32)
    scale[INVERSE] = weight * 2.0**-15
    return scale
