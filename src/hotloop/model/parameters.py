"""One table of parameter shapes, laid over flat buffers, so that a single pass can update them all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hotloop.model.config import ModelConfig
from hotloop.ops.protocol import Affine, Ops, Weight

_ALIGNMENT = 64  # elements; every parameter starts on a cache line, in 16 bits too


@dataclass(frozen=True)
class BlockWeights:
    attention_norm: Affine
    qkv: Affine
    projection: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True)
class Weights:
    tokens: Weight  # the embedding reads its master; the head reads its working copy, which is centred
    positions: Weight
    blocks: list[BlockWeights]
    final_norm: Affine


def _block_shapes(width: int) -> dict[str, tuple[int, ...]]:
    """In the order of `BlockWeights`."""
    return {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By the names that transformers uses. The two tables come first, then the matrices, then the vectors."""
    layers = {
        f"h.{i}.{name}": shape for i in range(config.layers) for name, shape in _block_shapes(config.width).items()
    }
    layers["ln_f"] = (config.width,)
    shapes: dict[str, tuple[int, ...]] = {
        "wte.weight": (config.vocabulary, config.width),
        "wpe.weight": (config.context, config.width),
    }
    shapes |= {f"{name}.weight": shape for name, shape in layers.items()}
    if config.bias:
        shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    return dict(sorted(shapes.items(), key=lambda item: -len(item[1])))


def count_parameters(config: ModelConfig) -> int:
    return sum(map(math.prod, parameter_shapes(config).values()))


class Parameters:
    """Masters, working copies and gradients, each one flat buffer with a named view for every parameter."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        self.config, self.ops = config, ops
        self._shapes = parameter_shapes(config) | {"wte.weight": (config.padded_vocabulary, config.width)}
        self._starts, size = {}, 0
        for name, shape in self._shapes.items():
            self._starts[name] = size
            size += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        matrices, vectors = self._starts["h.0.attn.c_attn.weight"], self._starts["h.0.ln_1.weight"]
        self.tables, self.matrices, self.vectors = slice(0, matrices), slice(matrices, vectors), slice(vectors, size)

        self.master = torch.zeros(size, dtype=torch.promote_types(ops.dtype, torch.float32), device=ops.context.device)
        self.working = self.master.to(ops.dtype)  # the same tensor, unless the type is narrower
        self.gradient = torch.zeros_like(self.master)

    def _view(self, flat: Tensor, name: str) -> Tensor:
        start, shape = self._starts[name], self._shapes[name]
        return flat[start : start + math.prod(shape)].view(shape)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of any buffer with this layout, without the vocabulary's padding."""
        return {name: self._view(flat, name)[: shape[0]] for name, shape in parameter_shapes(self.config).items()}

    def weights(self, accumulate: bool = False) -> Weights:
        """The views that the model uses. `accumulate` says whether backward adds to the gradients or overwrites them."""

        def weight(name: str) -> Weight:
            master, working, gradient = (self._view(flat, name) for flat in (self.master, self.working, self.gradient))
            return Weight(master, working, gradient, accumulate)

        def affine(name: str) -> Affine:
            return Affine(weight(f"{name}.weight"), weight(f"{name}.bias") if self.config.bias else None)

        names = _block_shapes(self.config.width)
        blocks = [BlockWeights(*(affine(f"h.{i}.{name}") for name in names)) for i in range(self.config.layers)]
        return Weights(weight("wte.weight"), weight("wpe.weight"), blocks, affine("ln_f"))

    def initialise(self, seed: int) -> None:
        """GPT-2's scheme: deviation 0.02, and less for the layers that add to the residual stream."""
        generator = torch.Generator(self.master.device).manual_seed(seed)
        for name, values in self.named(self.master).items():
            if values.dim() == 1:
                values.fill_(name.endswith("weight"))
            else:
                depth = 2 * self.config.layers if "c_proj" in name else 1
                values.normal_(std=0.02 / math.sqrt(depth), generator=generator)
        self.refresh()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, values in self.named(self.master).items():
            values.copy_(tensors[name])
        self.refresh()

    def refresh(self) -> None:
        """Derives the working copies from the masters."""
        self.working.copy_(self.master)
        self.centre_head()

    def centre_head(self) -> None:
        """Writes the head's 16-bit table, less a typical row.

        That shifts all of a token's logits alike, so the softmax is unchanged. Trained logits lie far from zero (near
        -100 in released GPT-2), where 16 bits are coarse. Any row near the mean serves, so a sample is enough.
        """
        if self.working is not self.master:
            table, head = (
                self._view(flat, "wte.weight")[: self.config.vocabulary] for flat in (self.master, self.working)
            )
            self.ops.centre(table, table[:: max(1, len(table) // 512)].mean(0), head)
