"""The ops for one new token of each text, on hotloop's kernels. For more than a few texts, products are training's."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from hotloop.kernels.decoding import attention, sampling
from hotloop.kernels.decoding.skinny import DEEPEST, MOST_ROWS, Columns, skinny
from hotloop.kernels.gemm import epilogues
from hotloop.ops.fused import FusedOps
from hotloop.ops.integers import as_integers
from hotloop.ops.protocol import Affine, Layers, Saved, Stream, Weight
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Operand
from hotloop.runtime.random import Dropout


@dataclass(frozen=True)
class _Unnormed:
    """The form in which a skinny product wants a norm's result: not computed yet."""

    x: Tensor
    epsilon: float


class FusedDecodingOps(FusedOps):
    """It keeps a copy of each of `layers`, which are all those of the blocks, in the form for skinny products."""

    def __init__(self, context: Context, layers: Layers, in_8_bits: bool = False) -> None:
        super().__init__(context)
        self._ended = torch.zeros(context.facts.multiprocessors, dtype=torch.int32, device=context.device)
        self._columns: dict[int, Columns] = {}
        for norm, layer in layers if all(len(layer.weight.master) <= DEEPEST for _, layer in layers) else ():
            weight = layer.weight
            values, units = as_integers(weight.master) if in_8_bits else (weight.working.T.contiguous(), None)
            own = Columns(values, units, layer.bias.master if layer.bias else None)
            self._columns[id(weight)] = (
                own.behind_norm(norm.weight.master, norm.bias.master if norm.bias else None) if norm else own
            )

    def _is_skinny(self, x: Operand, weight: Weight) -> bool:
        return isinstance(x, _Unnormed) or (len(x) <= MOST_ROWS and id(weight) in self._columns)

    def _skinny(self, x: Operand, layer: Affine, epilogue: epilogues.Epilogue, extra: Tensor | None = None) -> Tensor:
        rows, epsilon = (x.x, x.epsilon) if isinstance(x, _Unnormed) else (cast(Tensor, x), 0.0)
        columns = self._columns[id(layer.weight)]
        out = self._empty(len(rows), len(columns.values))
        skinny(self.context, rows, columns, epsilon, epilogue, extra, out)
        return out

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float, reader: Weight) -> tuple[Tensor, Operand, Saved]:
        if not self._is_skinny(stream.branch, reader):
            return super().add_norm(stream, norm, epsilon, reader)
        assert stream.residual is None, "a skinny product has done the add"
        return stream.branch, cast(Operand, _Unnormed(stream.branch, epsilon)), None

    def linear(self, x: Operand, layer: Affine) -> Tensor:
        return self._skinny(x, layer, epilogues.PLAIN) if self._is_skinny(x, layer.weight) else super().linear(x, layer)

    def linear_add(self, x: Operand, layer: Affine, residual: Tensor, dropout: Dropout | None) -> Stream:
        if not self._is_skinny(x, layer.weight):
            return super().linear_add(x, layer, residual, dropout)
        return Stream(None, self._skinny(x, layer, epilogues.RESIDUAL, residual), layer, None)

    def linear_gelu(self, x: Operand, layer: Affine, exact: bool, reader: Weight) -> tuple[Operand, Saved]:
        if not self._is_skinny(x, layer.weight):
            return super().linear_gelu(x, layer, exact, reader)
        return self._skinny(x, layer, epilogues.GELU_EXACT if exact else epilogues.GELU_TANH), None

    def attend_cached(self, qkv: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, scale: float) -> Tensor:
        return attention.attend_cached(self.context, qkv, cache, slots, positions, scale, self._ended)

    def head(self, x: Tensor, table: Weight, out: Tensor) -> None:
        if len(x) > 1:
            super().head(x, table, out)
        else:
            skinny(self.context, x, Columns(table.working), 0.0, epilogues.PLAIN, None, out)

    def sample(self, logits: Tensor, settings: Tensor, draws: Tensor, out: Tensor) -> None:
        sampling.sample(self.context, logits, settings, draws, out)
