"""`hotloop.load`: what it reads, and what it refuses."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

import hotloop
from hotloop.data.hub import Repository
from support import random_weights, write_model


@pytest.fixture
def own(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def fingerprint(model):
    return model.score(["Once upon"], [" a time"]), model.complete(["Once"], max_tokens=12, seed=0)


def assert_refused(name, cause, **options):
    with pytest.raises(hotloop.UserError, match=cause) as refusal:
        hotloop.load(name, device="cpu", **options)
    assert len(str(refusal.value).splitlines()) <= 2


@pytest.mark.parametrize(
    ("activation", "dtype", "shard"),
    [("gelu_new", torch.float32, "1GB"), ("gelu", torch.float16, "1GB"), ("gelu_new", torch.float32, "10KB")],
    ids=["plain", "exact GELU in fp16", "shards"],
)
def test_folder_from_save_pretrained_scores_as_in_transformers(tmp_path, config, activation, dtype, shard):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 48, "vocab_size": 257}
    origin = GPT2LMHeadModel(GPT2Config(**shape, n_inner=64, activation_function=activation, layer_norm_epsilon=1e-3))
    origin.transformer.load_state_dict(random_weights(config))
    origin.to(dtype).save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors").exists() == (shard == "1GB")

    model = hotloop.load(tmp_path, device="cpu", tokenizer="bytes")
    ids = torch.tensor(model.ids("Once upon a time"))
    expected = origin.double().eval()(ids[None, :-1]).logits[0].log_softmax(1)[range(15), ids[1:]].sum().item()
    assert model.score(["O"], ["nce upon a time"]) == pytest.approx([expected], rel=1e-6)
    assert model.config.exact_gelu == (activation == "gelu")


def test_8_bits_round_the_matrices_of_the_blocks_and_nothing_else(model, folder, config, tmp_path):
    weights = random_weights(config)
    for name, matrix in weights.items():
        if name.startswith("h.") and matrix.ndim == 2:
            unit = matrix.abs().amax(0) / 127
            weights[name] = (matrix / unit).round() * unit
    rounded = hotloop.load(write_model(tmp_path, config, weights), device="cpu")
    assert fingerprint(hotloop.load(folder, device="cpu", weight_bits=8)) == fingerprint(rounded) != fingerprint(model)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("harm", ["missing", "empty", "cut", "a folder"])
def test_missing_or_damaged_file_is_named(own, file, harm):
    content = (own / file).read_bytes()
    (own / file).unlink()
    if harm == "a folder":
        (own / file).mkdir()
    elif harm != "missing":
        (own / file).write_bytes(content[: -10 if harm == "cut" else 0])
    assert_refused(own, file)


@pytest.mark.parametrize(
    ("index", "cause"),
    [({}, "index.json"), ({"weight_map": {"a": 1}}, "index.json"), ({"weight_map": {"a": "gone"}}, "has no gone")],
)
def test_damaged_list_of_shards_is_refused(own, index, cause):
    (own / "model.safetensors").unlink()
    (own / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(own, cause)


def test_path_that_is_no_folder_is_refused(own):
    for name in own / "absent", own / "model.safetensors", "":
        assert_refused(name, "is not a model")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("model_type", "llama", 'model_type = "llama"'),
        ("activation_function", "relu", 'activation_function = "relu"'),
        ("tie_word_embeddings", "no", "tie_word_embeddings is not true or false"),
        ("attn_pdrop", 1, "attn_pdrop"),
        ("quantization_config", {"bits": 4}, "quantization_config"),
        ("n_layer", 2**30, "too few tensors"),
        ("n_embd", 2**30, "has no wte.weight"),
        ("hidden_size", 32, "has no wte.weight"),
        ("add_cross_attention", True, "add_cross_attention = true"),
        ("pruned_heads", {"0": [1]}, "pruned_heads"),
        ("n_inner", 32, "has no h.0.mlp.c_fc.weight"),
        ("n_layer", "2", "n_layer"),
        ("n_head", 0, "n_head"),
        ("n_head", 3, "n_head"),
        ("layer_norm_epsilon", -1, "layer_norm_epsilon"),
        ("n_layer", 1, "more layers"),
        ("n_layer", 3, "has no h.2"),
        ("n_positions", 64, "has no wpe.weight"),
    ],
)
def test_configuration_that_cannot_be_run_is_refused_by_name(own, key, value, cause):
    path = own / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    assert_refused(own, cause)


def test_weights_that_are_not_finite_are_refused(tmp_path, config):
    weights = random_weights(config)
    weights["h.1.mlp.c_fc.bias"][3] = torch.nan
    assert_refused(write_model(tmp_path, config, weights), "not finite")


def test_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path, config):
    assert_refused(write_model(tmp_path, replace(config, vocabulary=65)), "257 tokens, but .* only 65")


@pytest.mark.parametrize(("rows", "warned"), [(384, False), (5000, True)])
def test_tokenizer_with_far_fewer_tokens_gets_a_warning(tmp_path, config, caplog, rows, warned):
    hotloop.load(write_model(tmp_path, replace(config, vocabulary=rows)), device="cpu")
    assert ("--tokenizer" in caplog.text) == warned


@pytest.fixture
def hub(folder, monkeypatch):
    """Holds `someone/tiny`. Nothing reaches the network."""
    state = SimpleNamespace(online=True, cached={})

    class NotFoundError(huggingface_hub.errors.HfHubHTTPError):
        def __init__(self):
            self.response = SimpleNamespace(status_code=404)

    def look_up(url, **_):
        if not state.online:
            raise ConnectionError
        if "someone/tiny" not in url or not (folder / url.rpartition("/")[2]).exists():
            raise NotFoundError

    def download(_, file):
        return state.cached.setdefault(file, str(folder / file))

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file: state.cached.get(file))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", look_up)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def test_repository_is_fetched_once_and_then_needs_no_network(hub, model):
    assert fingerprint(hotloop.load("someone/tiny", device="cpu")) == fingerprint(model)
    hub.online = False
    assert fingerprint(hotloop.load("someone/tiny", device="cpu")) == fingerprint(model)


def test_file_that_the_cache_knows_to_be_absent_needs_no_network(hub):
    hub.online = False
    hub.cached = {"chat_template.jinja": huggingface_hub._CACHED_NO_EXIST}
    assert Repository("someone/tiny").find("chat_template.jinja") is None


@pytest.mark.parametrize(("online", "cause"), [(True, "nor a config.json"), (False, "the network")])
def test_mistyped_folder_is_named_as_a_folder_first(hub, online, cause):
    hub.online = online
    assert_refused("runs/mistyped", f"There is no folder 'runs/mistyped'.*{cause}")
