"""The twin's Philox masks, and how a step draws them."""

import math
from dataclasses import replace

import pytest
import torch

from hotloop.ops.philox import drop, kept, philox
from hotloop.runtime.random import Dropout
from support import SMALL, Trainer, random_batch, twin

TOKENS, WIDTH = 512, 275


def dropped_ones(rate, seed=0, offset=0, first_token=0):
    return drop(
        torch.ones(TOKENS, WIDTH), Dropout(rate, torch.tensor([seed, offset]), torch.tensor(first_token), False)
    )


def assert_share(events, share):
    """Within five standard deviations."""
    deviation = math.sqrt(share * (1 - share) / events.numel())
    assert events.double().mean().item() == pytest.approx(share, abs=5 * deviation)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_mask_keeps_the_right_share_and_scales_it_up(rate):
    values = dropped_ones(rate)
    assert_share(values != 0, 1 - rate)
    assert values.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)


@pytest.mark.parametrize("change", [{"seed": 1}, {"seed": 2**32}, {"offset": 1}, {"first_token": 1}], ids=str)
def test_masks_are_independent(change):
    assert_share(dropped_ones(0.5) == dropped_ones(0.5, **change), 0.5)


def test_heads_and_neighbouring_columns_are_independent():
    dropout = Dropout(0.5, torch.tensor([0, 0]), torch.tensor(0), True)
    first, second = kept(dropout, torch.arange(TOKENS), torch.arange(2)[:, None], torch.tensor(0), WIDTH)
    assert_share(first == second, 0.5)
    assert_share(first[:, 1:] == first[:, :-1], 0.5)


def test_mask_follows_the_token_and_not_its_place_in_the_micro_batch():
    assert torch.equal(dropped_ones(0.5)[50:], dropped_ones(0.5, first_token=50)[:-50])


def test_masks_differ_between_steps_and_repeat_for_a_seed():
    config = replace(SMALL, dropout=0.5)

    def losses(seed):
        trainer = Trainer(twin(seed=seed), config, rows=2)
        return [trainer.train(random_batch(config, 2), rate=0.0)[0] for _ in range(3)]

    assert losses(1) == losses(1)
    assert len({*losses(1), *losses(2)}) == 6


def test_every_place_in_every_step_has_an_offset_of_its_own(monkeypatch):
    config, offsets = replace(SMALL, dropout=0.5), set()
    monkeypatch.setattr("hotloop.ops.philox.philox", lambda *given: offsets.add(int(given[-1])) or philox(*given))
    trainer = Trainer(twin(), config, rows=1)
    for _ in range(2):
        trainer.train(random_batch(config, 1))
    assert len(offsets) == 2 * (1 + 3 * config.layers)


def test_evaluation_drops_nothing():
    batch = random_batch(SMALL, 2)
    plain, dropping = (Trainer(twin(), replace(SMALL, dropout=rate), rows=2) for rate in (0.0, 0.5))
    assert dropping.step.evaluate([batch]) == plain.step.evaluate([batch])
