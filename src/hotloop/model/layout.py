"""One table of parameter shapes, laid over flat buffers, so that a single pass can update many of them.

A buffer has two parts. The tables and vectors are *common*: every process keeps them on its device. The blocks'
matrices come as a row for each layer, and may be shared out among processes or kept on the host.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hotloop.model.config import ModelConfig

_ALIGNMENT = 128  # elements; every parameter starts on a cache line, in 8 bits too

MATRICES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def block_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """In the order of `BlockWeights`."""
    width, inner = config.width, config.mlp_width
    return {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }


def vocabulary_tables(config: ModelConfig) -> tuple[str, ...]:
    """The first is the embedding, and the last is the head."""
    return ("wte",) if config.tied else ("wte", "lm_head")


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By the names that transformers uses. The tables come first, then the matrices, then the vectors."""
    layers = {f"h.{i}.{name}": shape for i in range(config.layers) for name, shape in block_shapes(config).items()}
    layers["ln_f"] = (config.width,)
    tables = dict.fromkeys(vocabulary_tables(config), config.vocabulary) | {"wpe": config.context}
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (rows, config.width) for name, rows in tables.items()}
    shapes |= {f"{name}.weight": shape for name, shape in layers.items()}
    if config.bias:
        shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    return dict(sorted(shapes.items(), key=lambda item: -len(item[1])))


def count_parameters(config: ModelConfig) -> int:
    return sum(map(math.prod, parameter_shapes(config).values()))


class _Row:
    """Parameters end to end."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes, self.starts, self.size = shapes, {}, 0
        for name, shape in shapes.items():
            self.starts[name] = self.size
            self.size += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT

    def view(self, rows: Tensor, name: str) -> Tensor:
        return rows.narrow(-1, self.starts[name], math.prod(self.shapes[name])).view(
            *rows.shape[:-1], *self.shapes[name]
        )


class Layout:
    def __init__(self, config: ModelConfig) -> None:
        self.config, self.shapes = config, parameter_shapes(config)
        self.matrices = {f"h.{i}.{name}.weight": (i, name) for i in range(config.layers) for name in MATRICES}
        padded = {f"{name}.weight": (config.padded_vocabulary, config.width) for name in vocabulary_tables(config)}
        self.common = _Row({name: shape for name, shape in self.shapes.items() if name not in self.matrices} | padded)
        self.layer = _Row({name: block_shapes(config)[name] for name in MATRICES})

    def zeros(self, dtype: torch.dtype, device: torch.device | str, layers: range | None = None) -> "Buffer":
        layers = range(self.config.layers) if layers is None else layers
        sizes = (self.common.size,), (len(layers), self.layer.size)
        common, matrices = (torch.zeros(size, dtype=dtype, device=device) for size in sizes)
        return Buffer(self, common, matrices, layers)


@dataclass(frozen=True)
class Buffer:
    """A number for each common parameter, and for each in the matrices of `layers`."""

    layout: Layout
    common: Tensor
    matrices: Tensor  # (len(layers), the layout's layer.size)
    layers: range

    def only(self, layers: range) -> "Buffer":
        first = layers.start - self.layers.start
        return replace(self, matrices=self.matrices[first : first + len(layers)], layers=layers)

    def holds(self, name: str) -> bool:
        return name not in self.layout.matrices or self.layout.matrices[name][0] in self.layers

    def view(self, name: str) -> Tensor:
        """One parameter, with the vocabulary's padding."""
        if name not in self.layout.matrices:
            return self.layout.common.view(self.common, name)
        layer, matrix = self.layout.matrices[name]
        return self.stacked(matrix)[self.layers.index(layer)]

    def named(self) -> dict[str, Tensor]:
        """Views of all that it holds, without the vocabulary's padding."""
        return {name: self.view(name)[: shape[0]] for name, shape in self.layout.shapes.items() if self.holds(name)}

    def stacked(self, name: str) -> Tensor:
        """One of `MATRICES` in all its layers; or as a stack of one, a table, or the "vectors" in rows."""
        if name in MATRICES:
            return self.layout.layer.view(self.matrices, name)
        if name == "vectors":
            return self.common[self.layout.common.starts["h.0.ln_1.weight"] :].view(1, -1, _ALIGNMENT)
        return self.view(f"{name}.weight")[None]
