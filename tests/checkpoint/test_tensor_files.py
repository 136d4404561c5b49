import hashlib

import pytest
import torch
from safetensors.torch import save

from hotloop.checkpoint.tensor_files import save_and_hash, save_tensors
from hotloop.runtime import transfer


class Remote(torch.Tensor):
    """Is staged as a GPU's tensor is."""

    is_cpu = False


@pytest.mark.parametrize("place", ["cpu", "staged", "cuda"])
def test_files_have_the_bytes_that_the_library_would_write(tmp_path, monkeypatch, place):
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 4096)
    types = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64
    tensors = {str(dtype): (100 * torch.randn(301, 37)).to(dtype) for dtype in types}
    tensors |= {"scalar": torch.tensor(3), "flipped": torch.randn(5, 3).T, "part": torch.randn(9, 4)[2:5]}
    expected = save({name: x.contiguous() for name, x in tensors.items()}, {"format": "pt"})
    placed = {name: x.as_subclass(Remote) if place == "staged" else x.to(place) for name, x in tensors.items()}
    save_tensors(placed, tmp_path / "plain", {})
    assert save_and_hash(placed, tmp_path / "hashed") == hashlib.sha256(expected).hexdigest()
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "hashed").read_bytes() == expected
