"""Accumulation, evaluation and the update, on the twin."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.baseline import Baseline
from hotloop.data.batches import validation_batches
from hotloop.data.corpus import Corpus
from support import (
    SMALL,
    Trainer,
    assert_same_bits,
    assert_skips_bad_step,
    baseline_loss,
    in_our_layout,
    random_batch,
    twin,
)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("micro_rows", [1, 3])
def test_micro_batches_do_not_change_the_result(micro_rows, dropout):
    config = replace(SMALL, context=100, dropout=dropout)
    whole, split = (Trainer(twin(), config, 4, rows) for rows in (4, micro_rows))
    for seed in range(2):  # the second step must not add to the first one's gradient
        batch = random_batch(config, 4, seed, supervised=[1, 100, 0, 37])
        assert split.train(batch) == pytest.approx(whole.train(batch), rel=1e-12)
        torch.testing.assert_close(split.gradients(), whole.gradients(), rtol=1e-9, atol=1e-12)


def test_batch_without_targets_has_no_loss_and_no_gradient():
    assert Trainer(twin(), SMALL, rows=2).train(random_batch(SMALL, 2, supervised=[0, 0])) == (0, 0)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_validation_counts_each_token_once_whatever_the_batch(rows):
    generator = np.random.default_rng(0)
    documents = [generator.integers(SMALL.vocabulary, size=length) for length in (3, 120, 50, 1, 77, 49, 31)]
    trainer = Trainer(twin(), SMALL, rows)
    baseline, ids = Baseline(SMALL, trainer.weights(), padded=False), torch.from_numpy(np.concatenate(documents))
    windows = zip(ids[:-1].split(SMALL.context), ids[1:].split(SMALL.context), strict=True)
    total = sum(baseline(tokens[None], targets[None]).item() * len(tokens) for tokens, targets in windows)

    for _ in range(2):  # nothing is carried over from the evaluation before
        loss = trainer.step.evaluate(validation_batches(Corpus(documents), SMALL.context, rows))
        assert loss == pytest.approx(total / (len(ids) - 1), rel=1e-12)


@pytest.mark.parametrize(("clip", "clipped"), [(0.05, True), (100.0, False)])
def test_update_matches_torch_adamw_as_the_rate_changes(clip, clipped):
    trainer = Trainer(twin(), SMALL, rows=2, weight_decay=0.3, clip=clip)
    baseline = Baseline(SMALL, trainer.weights(), padded=False)
    groups = [
        {"params": [p for p in baseline.parameters() if p.dim() == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.3), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in range(1, 6):
        batch, rate = random_batch(SMALL, 2, seed=step), 2e-3 * step
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        baseline_loss(baseline, batch).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in baseline.parameters()]).item()
        for p in baseline.parameters():  # clip_grad_norm_ would add 1e-6 to the norm
            p.grad *= min(1, clip / norm)
        optimizer.step()
        assert (norm > clip) == clipped
        assert trainer.train(batch, rate)[1] == pytest.approx(norm, rel=1e-9)
    torch.testing.assert_close(trainer.weights(), in_our_layout(baseline.named_parameters()), rtol=1e-9, atol=1e-10)


def test_update_leaves_the_working_copies_as_loading_would():
    trainer, batch = Trainer(twin(torch.bfloat16), SMALL, rows=2), random_batch(SMALL, 2)
    before = trainer.train(batch, 1e-2)
    loaded = Trainer(twin(torch.bfloat16), SMALL, rows=2, weights=trainer.weights())
    loaded.parameters.middle.copy_(trainer.parameters.middle)  # the head is centred on a row from before the update
    loaded.parameters.narrow()
    assert trainer.train(batch) == loaded.train(batch) != before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_step_with_a_gradient_that_is_not_finite_leaves_no_trace(dtype):
    trainers = (Trainer(twin(dtype), SMALL, 2, 1) for _ in range(2))
    assert_skips_bad_step(*trainers, [random_batch(SMALL, 2, seed) for seed in range(3)])


@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
def test_one_bad_element_of_the_gradient_skips_the_update(poison, monkeypatch):
    ops, batch = twin(torch.float32), random_batch(SMALL, 2)
    trainer, norm = Trainer(ops, SMALL, rows=2), ops.squares
    trainer.train(batch, 1e-3)
    before = trainer.weights()
    monkeypatch.setattr(ops, "squares", lambda gradient: norm(gradient.index_fill_(0, torch.tensor(7), poison)))
    assert not math.isfinite(trainer.train(batch, 1e-3)[1])
    assert_same_bits(trainer.weights(), before)
