"""Models from transformers, nanoGPT and llm.c, in files laid out as their own code writes them."""

import contextlib
import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotloop
from benchmarks.baseline import Baseline
from hotloop.checkpoint.source import Source
from hotloop.model.config import ModelConfig
from support import assert_same_bits, random_weights, write_model

CONFIG = ModelConfig(layers=2, heads=2, width=8, context=20, vocabulary=257)
TEXT = "Once upon a time"


def nanogpt_state(config, prefix=""):
    """From torch.nn.Linear layers, as there. The head is the token table."""
    state = Baseline(config, random_weights(config), padded=False).state_dict()
    state["h.0.attn.bias"] = torch.ones(1, 1, config.context, config.context)
    head = {f"{prefix}lm_head.weight": state["wte.weight"]}
    return {f"{prefix}transformer.{name}": tensor for name, tensor in state.items()} | head


def nanogpt_arguments(config):
    sizes = config.layers, config.heads, config.width, config.context, config.vocabulary
    return dict(zip(("n_layer", "n_head", "n_embd", "block_size", "vocab_size"), sizes, strict=True))


def write_nanogpt(folder, config=CONFIG, state=None, **arguments):
    arguments = nanogpt_arguments(config) | {"bias": config.bias, "dropout": 0.2} | arguments
    state = state or nanogpt_state(config, "_orig_mod.")
    torch.save({"model": state, "model_args": arguments, "best_val_loss": torch.tensor(1.0)}, folder / "ckpt.pt")
    return folder / "ckpt.pt"


def write_llmc(folder, dtype=torch.float32):
    state = Baseline(CONFIG, random_weights(CONFIG)).state_dict()
    header = np.zeros(256, np.int32)
    header[:8] = 20240326, {torch.float32: 3, torch.bfloat16: 5}[dtype], 20, 257, 2, 2, 8, CONFIG.padded_vocabulary
    kinds = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    blocks = [f"h.{layer}.{kind}.{part}" for kind in kinds for part in ("weight", "bias") for layer in range(2)]
    names = ["wte.weight", "wpe.weight", *blocks, "ln_f.weight", "ln_f.bias"]
    values = torch.cat([state[name].flatten() for name in names]).to(dtype)
    (folder / "model.bin").write_bytes(header.tobytes() + values.view(torch.uint8).numpy().tobytes())
    return folder / "model.bin"


def write_pytorch_bin(folder, shards=1, zipped=True):
    (write_model(folder, CONFIG) / "model.safetensors").unlink()
    state = {f"transformer.{name}": tensor for name, tensor in random_weights(CONFIG).items()}
    state |= {"lm_head.weight": state["transformer.wte.weight"], "transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}
    files = {name: f"part{i % shards}.bin" if shards > 1 else "pytorch_model.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in state.items() if files[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def read(name):
    source = Source(name)
    return source.config(), source.tensors(source.config())


@pytest.mark.parametrize("shards", [1, 3])
def test_pytorch_model_bin(tmp_path, shards):
    config, tensors = read(write_pytorch_bin(tmp_path, shards))
    assert config == CONFIG
    assert_same_bits(tensors, random_weights(CONFIG))


def test_pickle_that_is_not_zipped_is_refused_by_name(tmp_path):
    with pytest.raises(hotloop.UserError, match=r"before PyTorch 1\.6.*safetensors"):
        read(write_pytorch_bin(tmp_path, zipped=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_llmc_loses_its_padding(tmp_path, dtype):
    config, tensors = read(write_llmc(tmp_path, dtype))
    assert config == CONFIG
    assert_same_bits(tensors, {name: tensor.to(dtype) for name, tensor in random_weights(CONFIG).items()})


@pytest.mark.parametrize(("bias", "gelu"), [(False, None), (True, None), (True, "tanh")])
def test_nanogpt_scores_as_at_its_origin_with_exact_gelu_unless_told(tmp_path, bias, gelu):
    config = replace(CONFIG, vocabulary=320, bias=bias, exact_gelu=gelu is None)  # padding is inside its softmax
    write_nanogpt(tmp_path, config)
    model = hotloop.load(tmp_path, device="cpu", tokenizer="bytes", gelu=gelu)
    ids = torch.tensor([list(TEXT.encode())])
    loss = Baseline(config, random_weights(config), padded=False).double()(ids[:, :-1], ids[:, 1:]).item()
    assert model.score([TEXT[0]], [TEXT[1:]]) == pytest.approx([-loss * (len(TEXT) - 1)], rel=1e-6)
    assert read(tmp_path / "ckpt.pt")[0] == replace(config, exact_gelu=True, dropout=0.2)


def test_earliest_nanogpt_has_a_head_of_its_own(tmp_path):
    head = torch.randn(257, 8)
    config, tensors = read(write_nanogpt(tmp_path, state=nanogpt_state(CONFIG) | {"lm_head.weight": head}))
    assert not config.tied and torch.equal(tensors["lm_head.weight"], head)


def test_build_nanogpt_is_read_without_its_class(tmp_path, monkeypatch):
    fields = {"__annotations__": dict.fromkeys(nanogpt_arguments(CONFIG), int), "__module__": "__main__"}
    theirs = dataclass(type("GPTConfig", (), fields))
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "GPTConfig", theirs, raising=False)
        torch.save({"model": nanogpt_state(CONFIG), "config": theirs(**nanogpt_arguments(CONFIG))}, tmp_path / "a.pt")
    config, tensors = read(tmp_path / "a.pt")
    assert config == CONFIG
    assert_same_bits(tensors, random_weights(CONFIG))


def test_code_in_a_pickle_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"wte.weight": Touch()}, write_pytorch_bin(tmp_path) / "pytorch_model.bin")
    for name in tmp_path, write_nanogpt(tmp_path, extra=Touch()):
        with pytest.raises(hotloop.UserError, match="runs no code"):
            read(name)
    assert not (tmp_path / "ran").exists()


def test_tensors_that_repeat_one_value_cannot_claim_a_huge_model(tmp_path):
    table = torch.zeros(1).expand(2**30, 8)
    state = nanogpt_state(CONFIG) | {"transformer.wte.weight": table, "lm_head.weight": table}
    with pytest.raises(hotloop.UserError, match="too small for its"):
        read(write_nanogpt(tmp_path, state=state, vocab_size=2**30))


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"transformer.h.0.attn.c_q.weight": torch.ones(1)}, "nanochat"),
        ({"wte.weight": torch.ones(1)}, "no model_args"),
        ([1], "no model_args"),
        ({"model_args": {}, "model": {"a": 1}}, "weights by name"),
        ({"model_args": {}, "model": {}}, "n_layer"),
    ],
)
def test_other_pickles_are_refused_by_name(tmp_path, saved, cause):
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(hotloop.UserError, match=cause):
        read(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("h.0.attn.q_norm.weight", torch.ones(4), "q_norm.* only GPT-2"),
        ("h.0.ln_1.weight", torch.ones(8, dtype=torch.int8), "quantised"),
        ("h.0.ln_1.weight", torch.ones(8, device="meta"), "plain tensor"),
        ("lm_head.weight", torch.ones(257, 8), "tie_word_embeddings to false"),
    ],
)
def test_tensor_that_gpt2_would_not_use_as_meant_is_refused(tmp_path, name, tensor, cause):
    torch.save(random_weights(CONFIG) | {name: tensor}, write_pytorch_bin(tmp_path) / "pytorch_model.bin")
    with pytest.raises(hotloop.UserError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize(("header", "cause"), [([20240520, 1], "token file"), ([20240326, 1], "version 1")])
def test_other_files_of_llmc_are_refused_by_name(tmp_path, header, cause):
    np.array(header + [0] * 300, np.int32).tofile(tmp_path / "a.bin")
    with pytest.raises(hotloop.UserError, match=cause):
        read(tmp_path / "a.bin")


@pytest.fixture(scope="module", params=["nanogpt", "llmc", "safetensors", "zipped", "old", "config"])
def stored(request, tmp_path_factory):
    """What to load, and the file to harm."""
    folder, kind = tmp_path_factory.mktemp("stored"), request.param
    if kind in ("nanogpt", "llmc"):
        name = file = write_nanogpt(folder) if kind == "nanogpt" else write_llmc(folder)
    elif kind in ("zipped", "old"):
        name, file = folder, write_pytorch_bin(folder, zipped=kind == "zipped") / "pytorch_model.bin"
    else:
        name, file = folder, write_model(folder, CONFIG) / ("config.json" if kind == "config" else "model.safetensors")
    shutil.copy(file, folder / "whole")
    return name, file


def original(stored):
    return stored[1].with_name("whole").read_bytes().rstrip(b"\n")


def load_with(stored, content):
    name, file = stored
    file.unlink()  # an earlier model may still map it
    file.write_bytes(content)
    return hotloop.load(name, device="cpu", tokenizer="bytes")


@given(st.randoms(use_true_random=True))
def test_truncated_file_is_refused(stored, random):
    with pytest.raises(hotloop.UserError) as refusal:
        load_with(stored, original(stored)[: random.randrange(random.choice([40, len(original(stored))]))])
    assert len(str(refusal.value).splitlines()) <= 2


@given(st.randoms(use_true_random=True))
def test_altered_file_is_refused_or_is_a_model_of_the_same_size(stored, random):
    """These formats have no checksum that a mapped read would test, so a changed weight is just another weight."""
    content = bytearray(original(stored))
    for _ in range(random.randint(1, 3)):
        content[random.randrange(*random.choice([(32,), (min(len(content), 3000),), (-300, 0)]))] = random.randrange(
            256
        )
    with contextlib.suppress(hotloop.UserError):
        config = load_with(stored, content).config
        assert (config.layers, config.width, config.context) == (2, 8, 20)
