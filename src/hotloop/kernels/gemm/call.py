"""One matrix product as the candidates receive it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hotloop.kernels.gemm.epilogues import Epilogue
from hotloop.kernels.tiles import is_aligned


@dataclass(frozen=True)
class Call:
    """out = epilogue(a @ b), for stacks of matrices with any strides between rows and between matrices."""

    a: Tensor  # (count, m, k), dense along either of the last two axes
    b: Tensor  # (count, k, n), likewise
    out: Tensor | None  # (count, m, n); None if only the epilogue's sums are wanted
    epilogue: Epilogue
    arguments: tuple[Any, ...] = ()
    extra: Tensor | None = None  # (count, m, n)
    flipped: Tensor | None = None  # (count, n, m): the second layout of an FP8 result
    scales: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)  # of FP8 a, b and out

    @property
    def transposed(self) -> tuple[bool, bool]:
        return self.a.stride(2) != 1, self.b.stride(2) != 1

    @property
    def aligned(self) -> tuple[bool, bool, bool]:
        """Whether the copy engine can address a, b, and the result with the extra matrix."""
        a, b = (is_aligned(x) if x.stride(2) == 1 else is_aligned(x.mT) for x in (self.a, self.b))
        return a, b, all(is_aligned(x) for x in (self.out, self.extra) if x is not None)
