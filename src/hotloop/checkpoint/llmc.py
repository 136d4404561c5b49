"""Reading llm.c's model files."""

import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from hotloop.checkpoint.stored import checked_config
from hotloop.data.token_files import LLMC_HEADER_BYTES, LLMC_SHARDS, OTHER_LLMC_FILES
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.model.layout import block_shapes

_KINDS = OTHER_LLMC_FILES | dict.fromkeys(LLMC_SHARDS, "token file")  # by magic number
_TYPES = {3: torch.float32, 5: torch.bfloat16}  # by the header's version


def is_llmc(start: bytes) -> bool:
    return int.from_bytes(start[:4], "little") in _KINDS


def read_llmc(path: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    with path.open("rb") as file:
        magic, version, *sizes, rows = struct.unpack("<8i", file.read(32).ljust(32, b"\0"))
    if _KINDS[magic] != "model":
        raise UserError(f"{path} is an llm.c {_KINDS[magic]}, not a model. Give a file such as model_*.bin.")
    if version not in _TYPES:
        raise UserError(f"{path} has version {version}, and hotloop reads 3 (fp32) and 5 (bf16). Export it again.")
    fields = dict(zip(("n_positions", "vocab_size", "n_layer", "n_head", "n_embd"), sizes, strict=True))
    config = checked_config(str(path), fields | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0))

    # In the file's order, with each kind for all layers at once. Matrices are (outputs, inputs).
    layers, width = config.layers, config.width
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (rows, width), "wpe.weight": (config.context, width)}
    for kind, shape in block_shapes(config).items():
        shapes |= {f"h.{{}}.{kind}.weight": (layers, *shape[::-1]), f"h.{{}}.{kind}.bias": (layers, shape[-1])}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}

    counts, dtype, size = [math.prod(shape) for shape in shapes.values()], _TYPES[version], path.stat().st_size
    if rows < config.vocabulary or size != LLMC_HEADER_BYTES + sum(counts) * dtype.itemsize:
        raise UserError(f"{path} is damaged: its {size:,} bytes do not fit its header. Copy it again.")
    values = torch.from_file(str(path), size=size, dtype=torch.uint8)[LLMC_HEADER_BYTES:].view(dtype)
    tensors: dict[str, Tensor] = {}
    for (name, shape), part in zip(shapes.items(), values.split(counts), strict=True):
        if name.startswith("h."):
            tensors |= {name.format(index): layer.t() for index, layer in enumerate(part.view(shape))}
        else:
            tensors[name] = part.view(shape)
    return config, tensors | {"wte.weight": tensors["wte.weight"][: config.vocabulary]}
