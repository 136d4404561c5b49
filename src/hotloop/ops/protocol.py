"""What a backend must provide. Activations are (tokens, width), in the backend's `dtype`.

Ops are as coarse as the fusions. A backward op returns the gradient of its input, and stores those of its parameters.
What is typed `Saved` belongs to the backend: the model only carries it from forward to backward.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hotloop.runtime.context import Context
from hotloop.runtime.random import Dropout

Saved = Any


@dataclass(frozen=True)
class Weight:
    """One parameter, as views of the flat buffers."""

    master: Tensor
    working: Tensor  # what matrix products read: a 16-bit copy, or the master itself
    gradient: Tensor
    accumulate: bool = False  # whether backward adds to `gradient`, or overwrites it


@dataclass(frozen=True)
class Affine:
    """The parameters of a linear layer, whose weight is (in, out), or of a layer norm."""

    weight: Weight
    bias: Weight | None


@dataclass(frozen=True)
class Stream:
    """The residual stream with its last add still to do: residual + dropout(branch + bias). The next norm does it."""

    residual: Tensor | None
    branch: Tensor
    bias: Weight | None
    dropout: Dropout | None


@dataclass(frozen=True)
class StreamGradient:
    residual: Tensor
    branch: Tensor


@dataclass(frozen=True)
class AdamW:
    """The part of an update that is the same for every parameter. The tensors are scalars on the device."""

    clipping: Tensor  # what the gradient is multiplied by. Unless it is positive, nothing is changed
    rate: Tensor
    updates: Tensor  # so far, this one included
    betas: tuple[float, float] = (0.9, 0.95)
    epsilon: float = 1e-8


class Ops(Protocol):
    context: Context
    dtype: torch.dtype
    name: str

    def prepare(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        """For each work, the fastest way to do it again and again. Call it inside `with context`.

        A work reads and writes the same tensors every time. Preparing may call it, but then launches no kernel.
        """

    def embed(self, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight) -> Tensor: ...

    def embed_backward(
        self, d_out: Tensor, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight
    ) -> None:
        """Always adds to the token table's gradient, which the head has started."""

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float) -> tuple[Tensor, Tensor, Saved]:
        """Returns the stream's sum and its layer norm."""

    def add_norm_backward(self, d_sum: Tensor | None, d_normed: Tensor, saved: Saved) -> StreamGradient:
        """Stores the gradients of the norm and of the stream's bias."""

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor: ...

    def linear_backward(self, d_out: Tensor, x: Tensor, weight: Weight) -> Tensor:
        """The gradient of a bias is left to the op that made `d_out`, which had it in registers."""

    def linear_gelu(self, x: Tensor, layer: Affine, exact: bool) -> tuple[Tensor, Saved]: ...

    def linear_backward_gelu(self, d_out: Tensor, x: Tensor, weight: Weight, saved: Saved) -> Tensor:
        """Goes back through a linear layer and on through the GELU that made its `x`, storing that one's bias gradient."""

    def pack(self, positions: Tensor) -> Saved:
        """What attention needs to know of documents laid end to end, in each of which positions count from 0."""

    def attention(self, qkv: Tensor, packing: Saved, heads: int, dropout: Dropout | None) -> tuple[Tensor, Saved]: ...

    def attention_backward(self, d_out: Tensor, saved: Saved, bias: Weight | None) -> Tensor:
        """`bias` is that of the layer that made `qkv`."""

    def head_loss(self, x: Tensor, table: Weight, vocabulary: int, targets: Tensor) -> Tensor:
        """Each token's cross-entropy over the first `vocabulary` rows of `table`. Zero where the target is negative."""

    def head_loss_backward(
        self, x: Tensor, table: Weight, vocabulary: int, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same losses, and the gradient of scale * their sum. One op, because the logits are too large to keep."""

    def norm(self, x: Tensor) -> Tensor:
        """The length of a flat vector."""

    def adamw(self, weight: Weight, moments: Tensor, decay: float, step: AdamW) -> None:
        """Updates a flat `weight`, its working copy, and its `moments` (2, size)."""

    def centre(self, table: Tensor, middle: Tensor, out: Tensor) -> None:
        """out = table - middle, rounded once."""
