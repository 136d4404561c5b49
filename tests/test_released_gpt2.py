"""The twin on OpenAI's weights, against transformers."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.model.config import ModelConfig
from support import build_model, load_in_transformers, logits, twin

CONFIG = ModelConfig(layers=12, heads=12, width=768, context=1024, vocabulary=50257)


@pytest.fixture(scope="module")
def released():
    try:
        return load_in_transformers("openai-community/gpt2")[0]
    except OSError as error:
        pytest.skip(f"cannot fetch openai-community/gpt2: {error}")


@pytest.fixture(scope="module")
def model(released):
    return build_model(twin(torch.float32), CONFIG, released.transformer.state_dict())


def window(folder, name, first, length):
    """Tokens, positions and targets."""
    tokenizer = load_tokenizer(str(folder / "gpt2-tokenizer.json"), [])
    ids = torch.tensor(tokenizer.encode((folder / name).read_text(encoding="utf-8")[:50000]))
    return ids[first : first + length], torch.arange(length), ids[first + 1 : first + length + 1]


def test_logits_match_transformers(released, model):
    tokens = torch.randint(CONFIG.vocabulary, (70,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = released(tokens[None]).logits[0]
    torch.testing.assert_close(logits(model, tokens, torch.arange(70)), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("name", "index"), [("wikitext2_test.txt", 0), ("tinyshakespeare.txt", 1)])
def test_window_loss_matches_the_reference(public_data, model, name, index):
    expected = json.loads((public_data / "gpt2-reference.json").read_text())["window_losses"][name][index]
    losses = model.losses(*window(public_data, name, 1024 * index, 1024))
    assert losses.mean().item() == pytest.approx(expected, abs=1e-5)


class ProductsInFloat32(TorchFunctionMode):
    """Adds bf16 products in float32 and rounds once, as PyTorch does, but quickly on a CPU that has no bf16."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (F.linear, torch.addmm, torch.Tensor.matmul) and arguments[0].dtype == torch.bfloat16:
            return function(*(None if x is None else x.float() for x in arguments)).bfloat16()
        return function(*arguments, **options or {})


def test_bf16_losses_are_close_token_by_token_and_centring_the_head_helps(public_data, released, model):
    text = window(public_data, "wikitext2_test.txt", 0, 512)
    exact = model.losses(*text)
    centred = build_model(twin(torch.bfloat16), CONFIG, released.transformer.state_dict())
    table = replace(centred.weights.tokens, working=centred.weights.tokens.master.bfloat16())
    plain = replace(centred, weights=replace(centred.weights, head=table))
    with ProductsInFloat32():
        error, plain_error = ((each.losses(*text) - exact).abs() for each in (centred, plain))

    # In nats. A few tokens magnify rounding in the blocks, which centring cannot help: the worst one is off by 0.4
    # to 0.6, depending on the order of sums, and by 0.8 in transformers' bf16.
    assert error.mean() < 0.03
    assert error.quantile(0.99) < 0.25
    assert error.max() < 0.8
    assert error.mean() < plain_error.mean() / 3
