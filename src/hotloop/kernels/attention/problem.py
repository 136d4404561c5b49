"""Attention as a problem for the tuner, which checks and times both versions where both apply."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.attention import hopper
from hotloop.kernels.attention.launch import attention, attention_backward, by_head, pack
from hotloop.kernels.attention.spans import BLOCK
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.fp8 import BACKWARD, FORWARD, Fp8, Operand, fixed_scale, parts
from hotloop.runtime.random import Dropout
from hotloop.runtime.tuner import Sized, Trial

_DOCUMENT = 1024  # tokens, in the trials


def suits_hopper(context: Context, head_size: int, dropout: Dropout | None) -> bool:
    return context.facts.hopper and head_size == hopper.SIZE.value and dropout is None


@dataclass(frozen=True)
class Attention(Sized):
    """Forward and backward together."""

    tokens: int
    heads: int
    fp8: bool
    dtype: torch.dtype = torch.bfloat16

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.tokens, _DOCUMENT, hopper.SIZE.value

    @property
    def kind(self) -> str:
        return "attention " + ("fp8" if self.fp8 else str(self.dtype).removeprefix("torch."))

    def candidates(self, facts: Facts) -> list[str]:
        return ["gluon", "triton"]

    def version(self, context: Context, head_size: int, dropout: Dropout | None) -> str:
        """The one to run, for causal attention within documents."""
        return context.choose(self) if suits_hopper(context, head_size, dropout) else "triton"

    def trial(self, context: Context) -> Trial:
        tokens, size, document = self.tokens, hopper.SIZE.value, _DOCUMENT
        generator = torch.Generator(context.device).manual_seed(0)
        qkv, d_out = (
            context.empty(tokens, count * self.heads * size, dtype=self.dtype).normal_(generator=generator)
            for count in (3, 1)
        )
        positions = torch.arange(tokens, dtype=torch.int32, device=context.device) % document
        scale = fixed_scale(16, context.device)

        def run(candidate: str) -> tuple[Operand, Operand, Tensor | None]:
            fp8_out = Fp8.empty(context, tokens, d_out.shape[1], scale, FORWARD) if self.fp8 else None
            d_qkv = Fp8.empty(context, tokens, qkv.shape[1], scale, BACKWARD) if self.fp8 else torch.empty_like(qkv)
            packing = pack(context, positions)
            out, saved = attention(context, qkv, packing, self.heads, size**-0.5, None, fp8_out, candidate)
            return out, d_qkv, attention_backward(context, d_out, saved, d_qkv, column_sums=True)

        def expected(rows: slice) -> tuple[Tensor, Tensor]:
            leaf = qkv[rows].float().requires_grad_()
            with torch.enable_grad():
                q, k, v = by_head(leaf, size).chunk(3)
                out = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
            return out.detach(), torch.autograd.grad(out, leaf, d_out[rows].float())[0]

        def is_right(candidate: str) -> bool:
            out, d_qkv, partials = run(candidate)
            assert partials is not None
            checks = []
            for first in {0, (tokens - 1) // document * document}:  # the first document and the last
                rows, blocks = (
                    slice(first, first + document),
                    slice(first // BLOCK.value, (first + document) // BLOCK.value),
                )
                wanted_out, wanted_d = expected(rows)
                checks.append(_close(partials[blocks].sum(0), wanted_d.sum(0), d_qkv.dtype))
                for got, wanted in (out[rows], wanted_out), (d_qkv[rows], wanted_d):
                    layouts = (
                        [got.widened(torch.float32), got.T.widened(torch.float32).T] if isinstance(got, Fp8) else [got]
                    )
                    checks += [_close(x, wanted, got.dtype) for x in layouts]
            for x in *parts(out)[:2], *parts(d_qkv)[:2], partials:
                if x is not None:
                    x.fill_(torch.nan)  # the next candidate gets this memory, and must not find the answer in it
            return all(checks)

        return Trial(run, is_right)


def _close(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Within one step of `dtype` on the whole, which is about four times the error of one rounding."""
    return bool((got - wanted).norm() <= torch.finfo(dtype).eps * wanted.norm())
