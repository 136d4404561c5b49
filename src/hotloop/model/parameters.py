"""One table of parameter shapes, laid over flat buffers, so that a single pass can update them all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hotloop.model.config import ModelConfig
from hotloop.model.scales import GRADIENT, INPUT, WEIGHT, Scales
from hotloop.ops.protocol import Affine, Layers, Ops, Weight
from hotloop.runtime.fp8 import FORWARD, Fp8

_ALIGNMENT = 128  # elements; every parameter starts on a cache line, in 8 bits too
_ALL = slice(None)


@dataclass(frozen=True)
class BlockWeights:
    attention_norm: Affine
    qkv: Affine
    projection: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine

    @property
    def layers(self) -> Layers:
        return [(self.attention_norm, self.qkv), (None, self.projection), (self.mlp_norm, self.up), (None, self.down)]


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

    matrix_names = tuple(name for name, shape in _block_shapes(1).items() if len(shape) == 2)

    def __init__(
        self, config: ModelConfig, ops: Ops, fp8: bool = False, one_pass: bool = False, trainable: bool = True
    ) -> None:
        """With `one_pass`, gradients are never added up over micro-batches, and so can be as narrow as activations."""
        self.config, self.ops = config, ops
        self._shapes = parameter_shapes(config) | {"wte.weight": (config.padded_vocabulary, config.width)}
        self._starts, size = {}, 0
        for name, shape in self._shapes.items():
            self._starts[name] = size
            size += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        self.positions = slice(self._starts["wpe.weight"], self._starts["h.0.attn.c_attn.weight"])
        self.vectors = slice(self._starts["h.0.ln_1.weight"], size)

        device = ops.context.device
        self.master = torch.zeros(size, dtype=torch.promote_types(ops.dtype, torch.float32), device=device)
        self.working = self.master.to(ops.dtype)  # the same tensor, unless the type is narrower
        like = self.working if one_pass and ops.narrow_gradients else self.master
        self.gradient = torch.zeros_like(like, device=device if trainable else "meta")
        # The head's narrow copies are centred on this row. That shifts all of a token's logits alike, which the softmax
        # ignores. Trained logits lie far from zero (near -100 in released GPT-2), where few bits are coarse.
        self.middle = None if self.working is self.master else self.master.new_zeros(config.width)
        # In FP8, a row of scales for the head and one for each matrix, and both layouts of their copies.
        self.scales = Scales(1 + config.layers * len(self.matrix_names), device) if fp8 else None
        self._fp8 = torch.zeros(2, size if fp8 else 0, dtype=FORWARD, device=device)

    def _view(self, flat: Tensor, name: str) -> Tensor:
        start, shape = self._starts[name], self._shapes[name]
        return flat[start : start + math.prod(shape)].view(shape)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of any buffer with this layout, without the vocabulary's padding."""
        return {name: self._view(flat, name)[: shape[0]] for name, shape in parameter_shapes(self.config).items()}

    def rows(self, flat: Tensor, part: slice) -> Tensor:
        """`positions` or `vectors` of any such buffer, as a stack of one matrix."""
        return flat[part].view(1, -1, _ALIGNMENT)

    def stacked(self, flat: Tensor, name: str) -> Tensor:
        """From any such buffer, one of `matrix_names` in all layers, or "wte" as a stack of one."""
        if name == "wte":
            return self._view(flat, "wte.weight")[None]
        first, layers = self._view(flat, f"h.0.{name}.weight"), self.config.layers
        return first.as_strided(
            (layers, *first.shape), ((self.vectors.start - self.positions.stop) // layers, *first.stride())
        )

    def stack(self, name: str, layers: slice = _ALL) -> Weight:
        """The same for every buffer, and if wanted for only some layers."""
        master, working, gradient = (self.stacked(x, name)[layers] for x in (self.master, self.working, self.gradient))
        plain = Weight(master, working, gradient, middle=self.middle if name == "wte" else None)
        if not self.scales:
            return plain
        rows, flipped = (self.stacked(flat, name)[layers] for flat in self._fp8)
        table = self.scales.table
        table = table[:1] if name == "wte" else table[1 + self.matrix_names.index(name) :: len(self.matrix_names)]
        fp8 = Fp8(rows, flipped.view(rows.mT.shape), table[layers, WEIGHT])
        return replace(plain, fp8=fp8, input_scale=table[layers, INPUT], gradient_scale=table[layers, GRADIENT])

    def weights(self, accumulate: bool = False, training: bool = True) -> Weights:
        """The views that the model uses. `accumulate` says whether backward adds to the gradients or overwrites them.

        FP8 is used only for `training`, so that evaluation neither touches the scales nor depends on them.
        """

        def weight(name: str) -> Weight:
            master, working, gradient = (self._view(flat, name) for flat in (self.master, self.working, self.gradient))
            return Weight(master, working, gradient, accumulate)

        def matrix(plain: Weight, name: str, index: int) -> Weight:
            if not (training and self.scales):
                return plain
            stack = self.stack(name)
            assert stack.fp8 and stack.input_scale is not None and stack.gradient_scale is not None
            fp8 = Fp8(stack.fp8.rows[index], stack.fp8.flipped[index], stack.fp8.scale[index])
            return replace(
                plain, fp8=fp8, input_scale=stack.input_scale[index], gradient_scale=stack.gradient_scale[index]
            )

        def affine(name: str, layer: int | None = None) -> Affine:
            path = name if layer is None else f"h.{layer}.{name}"
            main, bias = weight(f"{path}.weight"), weight(f"{path}.bias") if self.config.bias else None
            return Affine(matrix(main, name, layer or 0) if name in self.matrix_names else main, bias)

        names = _block_shapes(self.config.width)
        blocks = [BlockWeights(*(affine(name, layer) for name in names)) for layer in range(self.config.layers)]
        return Weights(matrix(weight("wte.weight"), "wte", 0), weight("wpe.weight"), blocks, affine("ln_f"))

    def initialise(self, seed: int) -> None:
        """GPT-2's scheme: deviation 0.02, and less for the layers that add to the residual stream."""
        generator = torch.Generator(self.master.device).manual_seed(seed)
        for name, values in self.named(self.master).items():
            if values.dim() == 1:
                values.fill_(name.endswith("weight"))
            else:
                depth = 2 * self.config.layers if "c_proj" in name else 1
                values.normal_(std=0.02 / math.sqrt(depth), generator=generator)
        self._refresh()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, values in self.named(self.master).items():
            values.copy_(tensors[name])
        self._refresh()

    def _refresh(self) -> None:
        """Derives the 16-bit copies from the masters. The FP8 copies follow from an update, even a skipped one."""
        if self.middle is not None:
            self.middle.copy_(self.typical_row())
        self.narrow()

    def narrow(self) -> None:
        """Rewrites only the 16-bit copies. In FP8, updates leave those of the matrices behind."""
        if self.middle is not None:
            self.working.copy_(self.master)
            torch.sub(self.stacked(self.master, "wte"), self.middle, out=self.stacked(self.working, "wte"))

    def typical_row(self) -> Tensor:
        """A row near the mean of the token table. Any such row serves as `middle`, so a sample is enough."""
        vocabulary = self.config.vocabulary
        return self.stacked(self.master, "wte")[0, : vocabulary : max(1, vocabulary // 64)].mean(0)
