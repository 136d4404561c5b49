"""FP8 training as a whole: emulated by the twin, and on the kernels where there is a GPU for them."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotloop
from hotloop.model.config import ModelConfig
from hotloop.model.scales import Scales
from hotloop.ops.choice import check_fp8, choose_ops, choose_precision
from hotloop.runtime.device import Facts
from hotloop.runtime.fp8 import FACTOR, INVERSE, PEAK
from support import Trainer, assert_same_bits, flat, random_batch, relative_error, twin

CONFIG = ModelConfig(layers=2, heads=2, width=128, context=128, vocabulary=257)
BATCH = random_batch(CONFIG, 4)


@contextmanager
def backend(name):
    if name == "twin":
        yield twin(torch.bfloat16)
        return
    with hotloop.Context() as context:
        if context.facts.capability not in (89, 90):
            pytest.skip("needs Hopper or Ada")
        yield choose_ops(context, torch.bfloat16, CONFIG.width, CONFIG.heads, "kernels")


@pytest.fixture(params=["twin", pytest.param("kernels", marks=pytest.mark.gpu)])
def ops(request):
    with backend(request.param) as ops:
        yield ops


def trainer_on(ops, **options):
    trainer = Trainer(ops, CONFIG, 4, fp8=True, **options)
    trainer.scales = trainer.parameters.scales.table
    return trainer


def test_first_step_already_has_the_right_scales(ops):
    """Two bits of mantissa err by 7% on average. A scale that was far off would flush or clip whole gradients."""
    trainer, exact = trainer_on(ops), Trainer(twin(torch.float32), CONFIG, 4)
    outcome = trainer.step.train(BATCH, 0.0)
    assert not outcome.overflowed
    assert outcome.read()[0] == pytest.approx(exact.train(BATCH)[0], rel=2e-3)
    assert relative_error(flat(trainer.gradients()), flat(exact.gradients())) < 0.25


def test_hundredfold_jump_skips_steps_until_the_scales_fit(ops):
    trainer = trainer_on(ops)
    trainer.train(BATCH)
    trainer.parameters.master.named()["h.1.ln_2.weight"].mul_(100)
    before = trainer.weights()
    assert trainer.step.train(BATCH, 1e-3).overflowed
    assert_same_bits(trainer.weights(), before)

    assert not all(trainer.step.train(BATCH, 0.0).overflowed for _ in range(4))
    exact = Trainer(twin(torch.float32), CONFIG, 4, weights=before)
    assert trainer.train(BATCH)[0] == pytest.approx(exact.train(BATCH)[0], rel=2e-3)


def test_evaluation_leaves_the_scales_alone(ops):
    trainer = trainer_on(ops)
    trainer.train(BATCH, 1e-3)
    before = trainer.scales.clone()
    assert trainer.step.evaluate([random_batch(CONFIG, 4, seed=1)]) > 0
    assert torch.equal(trainer.scales, before)


def test_evaluation_sees_the_latest_weights(ops):
    trainer = trainer_on(ops)
    for _ in range(3):
        trainer.train(BATCH, 1e-3)
    exact = Trainer(twin(torch.float32), CONFIG, 4, weights=trainer.weights())
    assert trainer.step.evaluate([BATCH]) == pytest.approx(exact.step.evaluate([BATCH]), rel=1e-3)


def test_runs_with_muon_and_micro_batches_learn_and_repeat_bit_for_bit(ops):
    first, second = (trainer_on(ops, muon=True, micro_rows=2) for _ in range(2))
    histories = [[trainer.train(BATCH, 1e-3, 0.01) for _ in range(8)] for trainer in (first, second)]
    assert histories[0] == histories[1]
    assert histories[0][-1][0] < histories[0][0][0] - 0.5
    assert_same_bits(first.weights(), second.weights())


@pytest.mark.parametrize(("fp8", "micro_rows"), [(False, 4), (True, 2)])
def test_deferred_updates_give_the_same_bits(ops, fp8, micro_rows):
    """One of the steps is followed by evaluation, which needs its update complete, and one is skipped."""

    def history(defer):
        trainer, figures = Trainer(ops, replace(CONFIG, layers=4), 4, micro_rows, fp8=fp8, defer=defer), []
        entry = trainer.parameters.master.named()["wpe.weight"][3, 5]
        for number in range(6):
            entry.fill_(torch.inf if number == 3 else 0)
            figures.append(str(trainer.train(BATCH, 1e-3 * (number + 1))))
            if number == 1:
                figures.append(trainer.step.evaluate([random_batch(CONFIG, micro_rows)]))
        return figures, trainer.weights()

    (figures, weights), (expected_figures, expected_weights) = history(True), history(False)
    assert figures == expected_figures
    assert_same_bits(weights, expected_weights)


@given(st.floats(1e-12, 1e12))
def test_factor_is_a_power_of_two_with_room_for_the_peak(peak):
    scales = Scales(1, torch.device("cpu"))
    scales.table[..., PEAK] = peak
    scales.advance()
    factor = scales.table[0, :, FACTOR]
    assert (factor.frexp().mantissa == 0.5).all() and (factor * scales.table[0, :, INVERSE] == 1).all()
    room = torch.tensor([448, 448, 57344]) / (peak * factor)
    assert ((room > 1.99) & (room < 512.01)).all()


@pytest.mark.parametrize("facts", [Facts("CPU"), Facts("A100", 80)])
def test_other_devices_are_refused(facts):
    with pytest.raises(hotloop.UserError, match=f"Hopper or Ada.*{facts.name}"):
        choose_precision(facts, "fp8")


@pytest.mark.parametrize(
    ("ops", "head_size", "tokens", "cause"),
    [(twin(), 64, 1024, "kernels"), (object(), 24, 1024, "head size"), (object(), 64, 200, "16 tokens")],
)
def test_shapes_and_backends_without_fp8_are_refused(ops, head_size, tokens, cause):
    with pytest.raises(hotloop.UserError, match=cause):
        check_fp8(ops, head_size, [tokens])
