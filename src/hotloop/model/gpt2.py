"""GPT-2, forward and backward, written once against the ops. Backward reads as forward reversed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

from torch import Tensor

from hotloop.model.config import ModelConfig
from hotloop.model.parameters import BlockWeights, Weights
from hotloop.ops.protocol import Ops, Saved, Stream, StreamGradient, Weight
from hotloop.runtime.fp8 import Operand
from hotloop.runtime.random import Dropout

Attend = Callable[[Tensor, Dropout | None, Weight], tuple[Operand, Saved]]
Dropouts = Iterator[Dropout | None]  # one for each place where dropout applies, in the order of forward


@dataclass(frozen=True)
class BlockSaved:
    attention_norm: Saved
    attention_input: Operand
    attention: Saved
    mixed: Operand
    mlp_norm: Saved
    mlp_input: Operand
    gelu: Saved
    hidden: Operand


def block(
    ops: Ops, config: ModelConfig, w: BlockWeights, stream: Stream, attend: Attend, dropouts: Dropouts
) -> tuple[Stream, BlockSaved]:
    x, attention_input, attention_norm = ops.add_norm(stream, w.attention_norm, config.epsilon, w.qkv.weight)
    mixed, attention = attend(ops.linear(attention_input, w.qkv), next(dropouts), w.projection.weight)
    stream = ops.linear_add(mixed, w.projection, x, next(dropouts))

    x, mlp_input, mlp_norm = ops.add_norm(stream, w.mlp_norm, config.epsilon, w.up.weight)
    hidden, gelu = ops.linear_gelu(mlp_input, w.up, config.exact_gelu, w.down.weight)
    stream = ops.linear_add(hidden, w.down, x, next(dropouts))
    return stream, BlockSaved(attention_norm, attention_input, attention, mixed, mlp_norm, mlp_input, gelu, hidden)


def block_backward(ops: Ops, w: BlockWeights, saved: BlockSaved, d_stream: StreamGradient) -> StreamGradient:
    d_up = ops.linear_backward_gelu(d_stream.branch, saved.hidden, w.down.weight, saved.gelu)
    d_input = ops.linear_backward(d_up, saved.mlp_input, w.up.weight)
    d_stream = ops.add_norm_backward(d_stream.residual, d_input, saved.mlp_norm)

    d_mixed = ops.linear_backward(d_stream.branch, saved.mixed, w.projection.weight)
    d_qkv = ops.attention_backward(d_mixed, saved.attention, w.qkv)
    d_input = ops.linear_backward(d_qkv, saved.attention_input, w.qkv.weight)
    return ops.add_norm_backward(d_stream.residual, d_input, saved.attention_norm)


@dataclass(frozen=True)
class GPT2:
    """`tokens`, `positions` and `targets` are flat. A position of 0 starts a document; a negative target is ignored."""

    ops: Ops
    config: ModelConfig
    weights: Weights
    before_block: Callable[[int], None] = lambda layer: None  # after this, forward reads that block's weights

    @property
    def dropout_places(self) -> int:
        return 1 + 3 * self.config.layers

    def packed(self, positions: Tensor) -> Attend:
        """Causal attention within each document, for any layer."""
        ops, packing = self.ops, self.ops.pack(positions)
        return lambda qkv, dropout, reader: ops.attention(qkv, packing, self.config.heads, dropout, reader)

    def _forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        dropouts: Dropouts,
        tape: list[BlockSaved] | None = None,
        attends: Iterable[Attend] | None = None,
    ) -> tuple[Operand, Saved]:
        """The final norm's output. What the blocks save goes on `tape`, if there is one."""
        ops, config, w = self.ops, self.config, self.weights
        attends = attends or repeat(self.packed(positions), config.layers)
        stream = Stream(None, ops.embed(tokens, positions, w.tokens, w.positions), None, next(dropouts))
        for layer, (block_weights, attend) in enumerate(zip(w.blocks, attends, strict=True)):
            self.before_block(layer)
            stream, saved = block(ops, config, block_weights, stream, attend, dropouts)
            if tape is not None:
                tape.append(saved)
        return ops.add_norm(stream, w.final_norm, config.epsilon, w.tokens)[1:]

    def hidden(self, tokens: Tensor, positions: Tensor, attends: Iterable[Attend] | None = None) -> Tensor:
        """What the head reads, without dropout. `attends`, one for each layer, replaces `packed`."""
        x, _ = self._forward(tokens, positions, repeat(None), attends=attends)
        assert isinstance(x, Tensor), "FP8 is for training only"
        return x

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """(tokens, vocabulary), in the masters' precision, and not shifted."""
        table = self.weights.tokens.master[: self.config.vocabulary]
        return self.hidden(tokens, positions).to(table.dtype) @ table.T

    def losses(self, tokens: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        """Each token's loss, without dropout."""
        x, _ = self._forward(tokens, positions, repeat(None))
        return self.ops.head_loss(x, self.weights.tokens, self.config.vocabulary, targets)

    def backpropagate(
        self, tokens: Tensor, positions: Tensor, targets: Tensor, scale: Tensor, dropouts: Dropouts
    ) -> Tensor:
        """Returns each token's loss, and stores the gradient of scale * their sum in the weights."""
        ops, w = self.ops, self.weights
        tape: list[BlockSaved] = []
        index = ops.index(tokens, positions)
        x, final_norm = self._forward(tokens, positions, dropouts, tape)
        ops.context.join()
        losses, d_x = ops.head_loss_backward(x, w.tokens, self.config.vocabulary, targets, scale)
        d_stream = ops.add_norm_backward(None, d_x, final_norm)
        for block_weights in reversed(w.blocks):
            d_stream = block_backward(ops, block_weights, tape.pop(), d_stream)
            ops.context.join_late()  # the gradients of the block above are complete, and its activations can go
        assert isinstance(d_stream.branch, Tensor)  # no product reads it
        ops.embed_backward(d_stream.branch, index, w.tokens, w.positions)
        ops.context.join()
        return losses
