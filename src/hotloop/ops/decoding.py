"""The ops for one new token of each text, on hotloop's kernels. For more than a few texts, products are training's."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from hotloop.kernels.decoding import attention, sampling
from hotloop.kernels.decoding.columns import Columns
from hotloop.kernels.decoding.few_rows import MOST_ROWS, few_rows
from hotloop.kernels.decoding.one_row import DEEPEST, one_row
from hotloop.kernels.gemm import epilogues
from hotloop.ops.fused import FusedOps
from hotloop.ops.integers import as_integers
from hotloop.ops.protocol import Affine, Layers, Saved, Stream, Weight
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Operand
from hotloop.runtime.random import Dropout

_HEAD_ROWS = 16  # beyond which cuBLAS is faster


@dataclass(frozen=True)
class _Unfinished:
    """What a skinny product wants as input: with the norm, or the sum of attention's parts, left to do."""

    x: Tensor
    epsilon: float = 0.0
    log_sums: Tensor | None = None

    def __len__(self) -> int:
        return len(self.x) if self.log_sums is None else 1


def _columns(norm: Affine | None, matrix: Tensor, bias: Weight | None, in_8_bits: bool) -> Columns:
    """`matrix` is (in, out), in float32."""
    gain, added = norm.weight.master if norm else None, bias.master if bias else None
    if norm and norm.bias:
        added = norm.bias.master @ matrix + (0 if added is None else added)
    if in_8_bits:  # the gain stays apart: where it is small, the stream is often huge
        return Columns(*as_integers(matrix), gain, added, None if gain is None else gain @ matrix)
    values = (matrix if gain is None else matrix * gain[:, None]).T.bfloat16().contiguous()
    return Columns(values, bias=added, gained=None if gain is None else values.sum(1, dtype=matrix.dtype))


class FusedDecodingOps(FusedOps):
    """It keeps a copy of each of `layers`, those of the blocks and then the head, in the form for skinny products."""

    def __init__(self, context: Context, layers: Layers, in_8_bits: bool = False) -> None:
        super().__init__(context)
        *blocks, (final_norm, head) = layers
        self._table, table = head.weight, head.weight.master
        self._columns: dict[int, Columns] = {}
        if all(len(layer.weight.master) <= DEEPEST for _, layer in blocks):
            self._columns = {id(x.weight): _columns(norm, x.weight.master, x.bias, in_8_bits) for norm, x in blocks}
            self._columns[id(self._table)] = _columns(final_norm, (table - table.mean(0)).T, None, in_8_bits=False)

    def _is_skinny(self, x: Operand, weight: Weight) -> bool:
        return len(x) <= (_HEAD_ROWS if weight is self._table else MOST_ROWS) and id(weight) in self._columns

    def _skinny(
        self,
        x: Operand,
        weight: Weight,
        epilogue: epilogues.Epilogue,
        extra: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        rows, columns = x if isinstance(x, _Unfinished) else _Unfinished(cast(Tensor, x)), self._columns[id(weight)]
        out = self._empty(len(rows), len(columns.matrix)) if out is None else out
        if len(rows) == 1:
            one_row(self.context, rows.x, rows.log_sums, columns, rows.epsilon, epilogue, extra, out)
        else:
            few_rows(self.context, rows.x, columns, rows.epsilon, epilogue, extra, out)
        return out

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float, reader: Weight) -> tuple[Tensor, Operand, Saved]:
        if not self._is_skinny(stream.branch, reader):
            return super().add_norm(stream, norm, epsilon, reader)
        assert stream.residual is None, "a skinny product has done the add"
        return stream.branch, cast(Operand, _Unfinished(stream.branch, epsilon)), None

    def linear(self, x: Operand, layer: Affine) -> Tensor:
        if not self._is_skinny(x, layer.weight):
            return super().linear(x, layer)
        return self._skinny(x, layer.weight, epilogues.PLAIN)

    def linear_add(self, x: Operand, layer: Affine, residual: Tensor, dropout: Dropout | None) -> Stream:
        if not self._is_skinny(x, layer.weight):
            return super().linear_add(x, layer, residual, dropout)
        return Stream(None, self._skinny(x, layer.weight, epilogues.RESIDUAL, residual), layer, None)

    def linear_gelu(self, x: Operand, layer: Affine, exact: bool, reader: Weight) -> tuple[Operand, Saved]:
        if not self._is_skinny(x, layer.weight):
            return super().linear_gelu(x, layer, exact, reader)
        return self._skinny(x, layer.weight, epilogues.gelu(exact, with_slope=False)), None

    def attend_cached(self, qkv: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, scale: float) -> Operand:
        parts = attention.PARTS if len(qkv) == 1 and self._columns else 1
        mixed, log_sums = attention.attend_cached(self.context, qkv, cache, slots, positions, scale, parts)
        return mixed if log_sums is None else cast(Operand, _Unfinished(mixed, log_sums=log_sums))

    def head(self, x: Tensor, table: Weight, out: Tensor) -> None:
        if isinstance(x, _Unfinished):
            self._skinny(x, table, epilogues.PLAIN, out=out)
        else:
            super().head(x, table, out)

    def sample(self, logits: Tensor, settings: Tensor, draws: Tensor, out: Tensor) -> None:
        sampling.sample(self.context, logits, settings, draws, out)
