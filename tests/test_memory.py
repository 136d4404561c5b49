"""Recomputing, offloading and fp16, and the choice of what fits."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import hotloop
from hotloop.model.config import ModelConfig
from hotloop.ops.choice import choose_ops
from hotloop.training import memory
from hotloop.training.memory import Budget, Fit
from hotloop.training.options import SIZES, Options
from hotloop.training.parallel import Group
from hotloop.training.recipe import Recipe
from support import SMALL, Trainer, assert_same_bits, flat, random_batch, relative_error, twin

CONFIG = ModelConfig(layers=2, heads=2, width=128, context=128, vocabulary=257, dropout=0.1)


@contextmanager
def backend(name):
    with hotloop.Context("cuda" if "gpu" in name else "cpu") as context:
        dtype = torch.float32 if "fp32" in name else torch.bfloat16
        yield choose_ops(context, dtype, CONFIG.width, CONFIG.heads, "kernels" if "kernels" in name else "torch")


@pytest.mark.parametrize(
    "name", ["fp32", "bf16", *(pytest.param(f"gpu {x}", marks=pytest.mark.gpu) for x in ("kernels", "fp32"))]
)
@pytest.mark.parametrize("means", ["recompute", "offload"])
def test_saving_memory_changes_no_bit(name, means):
    def history(**options):
        with backend(name) as ops:
            trainer = Trainer(ops, CONFIG, 4, 1, **options)
            return [trainer.train(random_batch(CONFIG, 4, seed), 1e-3) for seed in range(3)], trainer.weights()

    (figures, weights), (expected_figures, expected_weights) = history(**{means: True}), history()
    assert figures == expected_figures
    assert_same_bits(weights, expected_weights)


def test_offloaded_muon_agrees_with_resident():
    trainers = [Trainer(twin(), SMALL, 2, muon=True, offload=offload) for offload in (False, True)]
    for seed in range(3):
        for trainer in trainers:
            trainer.train(random_batch(SMALL, 2, seed), 1e-3)
    torch.testing.assert_close(*(trainer.weights() for trainer in trainers), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("muon", [False, True])
def test_fp16_follows_fp32_once_its_loss_scale_has_fallen_far_enough(muon):
    half, exact = (Trainer(twin(dtype), SMALL, 2, muon=muon) for dtype in (torch.float16, torch.float32))
    batch, start, scale = random_batch(SMALL, 2), half.weights(), half.step.optimizer.loss_scale
    scale.fill_(2.0**24)
    skipped = 0
    while not torch.tensor(figures := half.train(batch, 1e-3)).isfinite().all():
        skipped += 1
        assert scale == 2.0 ** (24 - skipped)
        assert_same_bits(half.weights(), start)
    assert skipped and figures == pytest.approx(exact.train(batch, 1e-3), rel=2e-3)
    assert relative_error(flat(half.gradients()) / scale, flat(exact.gradients())) < 4 * torch.finfo(torch.float16).eps
    assert half.train(batch)[0] - figures[0] == pytest.approx(exact.train(batch)[0] - figures[0], rel=0.02)

    half.step.optimizer.updates.fill_(999)
    scale.fill_(64)
    half.train(batch)
    assert scale == 128


def fit(monkeypatch, gpu, host=128, size="1558m", earlier=None, **options):
    monkeypatch.setattr(memory, "available_memory", lambda device: (gpu if device == "cuda:0" else host) * 2**30)
    ops = SimpleNamespace(
        context=SimpleNamespace(on_gpu=True, device="cuda:0"), dtype=torch.bfloat16, narrow_gradients=True
    )
    recipe = Recipe(ModelConfig(*SIZES[size], 50257), 1, 128, 128, 1e-4, None, 0, 0.1, 1.0, 1, 0)
    return Budget(recipe, ops, Group(), fp8=False).fit(Options(**options), earlier)


def test_less_memory_brings_smaller_passes_then_recomputing_then_offload(monkeypatch):
    chosen = [fit(monkeypatch, gib / 4) for gib in range(320, 45, -1)]
    means = [(each.offload, each.recompute, -each.rows) for each in chosen]
    assert means == sorted(means) and len({each[:2] for each in means}) == 4
    assert fit(monkeypatch, 80, size="124m") == Fit(32)


def test_resumed_run_keeps_its_passes_while_they_fit(monkeypatch):
    earlier = fit(monkeypatch, 40)
    assert fit(monkeypatch, 80, earlier=earlier) == earlier != fit(monkeypatch, 80)
    assert fit(monkeypatch, 32, earlier=earlier) == replace(earlier, recompute=True)
    assert fit(monkeypatch, 12, earlier=earlier) == fit(monkeypatch, 12)


def test_small_host_saves_in_place(monkeypatch):
    assert fit(monkeypatch, 24, host=31).save_in_place and not fit(monkeypatch, 24, host=64).save_in_place


@pytest.mark.parametrize(
    ("gpu", "host", "options", "message"),
    [
        (8, 128, {}, r"cuda:0 has 8\.0.*smaller model.*torchrun"),
        (24, 128, {"offload": False}, "leave out --no-offload"),
        (12, 128, {"micro_batch_tokens": 65536}, "leave out --micro-batch-tokens"),
        (24, 16, {}, r"the host has 16\.0"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_would_help(monkeypatch, gpu, host, options, message):
    with pytest.raises(hotloop.UserError, match=message):
        fit(monkeypatch, gpu, host, **options)
