"""Writing safetensors files, from any device. The library would need all of a file on the host, and cannot hash it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from hotloop.runtime.transfer import host_pieces

_TYPES = {  # in the library's order, which keeps every tensor aligned
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
}


def _contents(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Iterator[memoryview]:
    names = sorted(tensors, key=lambda name: (list(_TYPES).index(tensors[name].dtype), name))
    fields: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        x, start = tensors[name], end
        end += x.nbytes
        fields[name] = {"dtype": _TYPES[x.dtype], "shape": list(x.shape), "data_offsets": [start, end]}
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield memoryview(len(header).to_bytes(8, "little") + header)
    yield from host_pieces(tensors[name] for name in names)


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    with path.open("wb") as file:
        file.writelines(_contents(tensors, metadata))


def save_and_hash(tensors: Mapping[str, Tensor], path: Path) -> str:
    """Returns the file's SHA-256, which another thread works out meanwhile."""
    digest = hashlib.sha256()
    with path.open("wb") as file, ThreadPoolExecutor(1) as thread:
        hashing = None
        for piece in _contents(tensors, {}):
            if hashing:
                hashing.result()  # before its piece is overwritten
            hashing = thread.submit(digest.update, piece)
            file.write(piece)
    return digest.hexdigest()
