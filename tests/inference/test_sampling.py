"""Which tokens are picked, and how often."""

from dataclasses import replace

import pytest
import torch

import hotloop
from support import write_model

SAMPLES = 2000


def first_tokens(model, **options):
    wholes = model.complete([[5]] * SAMPLES, max_tokens=1, seed=0, **options)
    return torch.tensor([(whole.tokens or [model.tokenizer.end_of_text])[0] for whole in wholes])


def intended(logprobs, temperature, top_k=None, top_p=1.0):
    values, ids = (logprobs / temperature).topk(top_k or len(logprobs))
    shares = values.softmax(0)
    shares *= shares.cumsum(0) - shares < top_p
    return torch.zeros_like(logprobs).scatter(0, ids, shares / shares.sum())


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"temperature": 1.5, "top_k": 6},
        {"temperature": 0.7, "top_p": 0.4},
        {"temperature": 0.7, "top_k": 12, "top_p": 0.7},
    ],
    ids=str,
)
def test_frequencies_fit_the_intended_distribution(model, forward, options):
    expected = SAMPLES * intended(forward([5])[0], **options)
    counts = first_tokens(model, **options).bincount(minlength=len(expected)).double()
    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    assert counts[expected == 0].sum() == 0 and counts[common].all() and common.sum() > 3

    groups = [(counts[common], expected[common])] + [(counts[rare].sum(), expected[rare].sum())] * bool(rare.any())
    chi_square = sum(((seen - due) ** 2 / due).sum() for seen, due in groups)
    freedom = common.sum() + rare.any() - 1
    assert torch.special.gammaincc(freedom / 2, chi_square / 2) > 0.001  # the chance of a worse fit


@pytest.mark.parametrize("rows", [257, 384], ids=["padded by hotloop", "padded in the file"])
def test_rows_of_padding_are_never_sampled(tmp_path, config, rows):
    model = hotloop.load(write_model(tmp_path, replace(config, vocabulary=rows)), device="cpu")
    assert model.config.padded_vocabulary == 384  # at this temperature, a third of the samples would fall there
    assert first_tokens(model, temperature=100).max() == 256


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-8}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}],
    ids=str,
)
def test_extreme_settings_are_greedy(model, options):
    assert model.complete(["Once"], max_tokens=8, **options) == model.complete(["Once"], max_tokens=8, temperature=0)


@pytest.mark.parametrize("top_k", [0, 257, 258, 10**30])
def test_top_k_beyond_the_vocabulary_keeps_all(model, top_k):
    assert model.complete(["a"], max_tokens=8, seed=1, top_k=top_k) == model.complete(["a"], max_tokens=8, seed=1)


def test_seed_repeats_a_result_and_copies_of_a_prompt_differ(model):
    def tokens(seed):
        return [tuple(whole.tokens) for whole in model.complete(["a", "a"], max_tokens=12, seed=seed)]

    assert tokens(0) == tokens(0)
    assert len({*tokens(0), *tokens(1), *tokens(-1)}) == 6
    assert tokens(None) != tokens(None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "--temperature must be at least 0"),
        ({"temperature": float("nan")}, "--temperature must be a finite number"),
        ({"top_k": -1}, "--top-k must be at least 0"),
        ({"top_p": 1.5}, "--top-p must be at most 1"),
        ({"max_tokens": 2.5}, "--max-tokens must be a whole number"),
        ({"stop": ""}, "--stop"),
        ({"stop": [5]}, "--stop"),
        ({"max_new_tokens": 5}, "Did you mean 'max_tokens'"),
    ],
    ids=str,
)
def test_bad_setting_gets_a_plain_error(model, options, cause):
    with pytest.raises(hotloop.UserError, match=cause):
        model.generate("a", **options)
