"""Reading llm.c's model files."""

import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from hotloop.checkpoint.stored import checked_config
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig

_HEADER_BYTES = 1024
_MODEL = 20240326
_TYPES = {3: torch.float32, 5: torch.bfloat16}  # by the header's version
_OTHER_FILES = {
    20240327: "debug state",
    20240328: "tokenizer",
    20240520: "token file",
    20240522: "multiple-choice set",
    20240527: "training state",
    20240801: "token file",
}


def is_llmc(start: bytes) -> bool:
    return int.from_bytes(start[:4], "little") in (_MODEL, *_OTHER_FILES)


def read_llmc(path: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    with path.open("rb") as file:
        magic, version, *sizes, rows = struct.unpack("<8i", file.read(32).ljust(32, b"\0"))
    if magic != _MODEL:
        raise UserError(f"{path} is an llm.c {_OTHER_FILES[magic]}, not a model. Give a file such as model_*.bin.")
    if version not in _TYPES:
        raise UserError(f"{path} has version {version}, and hotloop reads 3 (fp32) and 5 (bf16). Export it again.")
    fields = dict(zip(("n_positions", "vocab_size", "n_layer", "n_head", "n_embd"), sizes, strict=True))
    config = checked_config(str(path), fields | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0))

    # In the file's order, with each kind for all layers at once. Matrices are (outputs, inputs).
    layers, width = config.layers, config.width
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (rows, width), "wpe.weight": (config.context, width)}
    for kind, shape in {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (4 * width, width),
        "mlp.c_proj": (width, 4 * width),
    }.items():
        shapes |= {f"h.{{}}.{kind}.weight": (layers, *shape), f"h.{{}}.{kind}.bias": (layers, shape[0])}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}

    counts, dtype, size = [math.prod(shape) for shape in shapes.values()], _TYPES[version], path.stat().st_size
    if rows < config.vocabulary or size != _HEADER_BYTES + sum(counts) * dtype.itemsize:
        raise UserError(f"{path} is damaged: its {size:,} bytes do not fit its header. Copy it again.")
    values = torch.from_file(str(path), size=size, dtype=torch.uint8)[_HEADER_BYTES:].view(dtype)
    tensors: dict[str, Tensor] = {}
    for (name, shape), part in zip(shapes.items(), values.split(counts), strict=True):
        if name.startswith("h."):
            tensors |= {name.format(index): layer.t() for index, layer in enumerate(part.view(shape))}
        else:
            tensors[name] = part.view(shape)
    return config, tensors | {"wte.weight": tensors["wte.weight"][: config.vocabulary]}
