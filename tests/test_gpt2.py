"""The written-out passes, on the twin in float64, against autograd on a model that shares no code with them."""

from dataclasses import replace
from itertools import repeat

import pytest
import torch

from benchmarks.baseline import Baseline
from hotloop.model.gpt2 import GPT2
from support import (
    SMALL,
    UNUSUAL,
    Trainer,
    baseline_loss,
    build_model,
    build_parameters,
    flat,
    in_our_layout,
    logits,
    random_batch,
    random_weights,
    twin,
)

TIGHT = {"rtol": 1e-9, "atol": 1e-12}
SHAPES = {
    "tanh": SMALL,
    "exact": replace(SMALL, exact_gelu=True),
    "tanh, no biases": replace(SMALL, bias=False),
    "exact, no biases": replace(SMALL, exact_gelu=True, bias=False),
    "length 1": replace(SMALL, context=1),
    "length 1023": replace(SMALL, layers=1, context=1023),
    "length 4000": replace(SMALL, layers=1, context=4000),
    "width 275": replace(SMALL, width=275, heads=25),
    "width 1600": replace(SMALL, layers=1, width=1600, heads=25, context=5),
}


@pytest.mark.parametrize("name", SHAPES)
def test_backward_matches_autograd(name):
    config = SHAPES[name]
    batch = random_batch(config, 2, supervised=[config.context, config.context // 2])
    trainer = Trainer(twin(), config, rows=2)
    baseline = Baseline(config, trainer.weights(), padded=False)
    expected = baseline_loss(baseline, batch)
    expected.backward()
    gradients = in_our_layout((name, value.grad) for name, value in baseline.named_parameters())

    loss, norm = trainer.train(batch)
    assert loss == pytest.approx(expected.item(), rel=1e-12)
    assert norm == pytest.approx(flat(gradients).norm().item(), rel=1e-9)
    torch.testing.assert_close(trainer.gradients(), gradients, **TIGHT)


@pytest.mark.parametrize("changes", [{}, UNUSUAL | {"attention_dropout": 0.0, "scale_by_size": False}], ids=str)
def test_backward_with_dropout_matches_finite_differences(changes):
    config = replace(SMALL, dropout=0.3, context=11, **changes)
    batch, generator = random_batch(config, 2), torch.Generator().manual_seed(0)
    weights = {name: values.double() for name, values in random_weights(config).items()}

    def loss_at(changed):
        """A fresh context starts from the same Philox state."""
        return Trainer(twin(), config, rows=2, weights=weights | changed).train(batch)[0]

    trainer = Trainer(twin(), config, rows=2, weights=weights)
    trainer.parameters.gradient.common.fill_(1)  # left by an earlier step
    trainer.train(batch)
    for name, gradient in trainer.gradients().items():
        nudge = 1e-6 * torch.randn(gradient.shape, generator=generator, dtype=torch.float64)
        change = (loss_at({name: weights[name] + nudge}) - loss_at({name: weights[name] - nudge})) / 2
        assert (gradient * nudge).sum().item() == pytest.approx(change, rel=1e-6, abs=1e-14), name


def backpropagate(parameters, tokens, positions, targets):
    model = GPT2(parameters.ops, parameters.config, parameters.weights())
    losses = model.backpropagate(tokens, positions, targets, torch.tensor(1.0), repeat(None))
    return losses, torch.cat([parameters.gradient.common, parameters.gradient.matrices.flatten()])


def test_packed_documents_equal_the_same_documents_alone():
    lengths = [7, 7, 1, 50, 13, 7]
    tokens, targets = torch.randint(SMALL.vocabulary, (2, sum(lengths)), generator=torch.Generator().manual_seed(0))
    packed = torch.stack([tokens, torch.cat([torch.arange(length) for length in lengths]), targets])
    parameters = build_parameters(twin(), SMALL)
    alone = [backpropagate(parameters, *document) for document in packed.split(lengths, dim=1)]
    losses, gradients = zip(*alone, strict=True)
    torch.testing.assert_close(backpropagate(parameters, *packed), (torch.cat(losses), sum(gradients)), **TIGHT)


def test_evaluation_and_training_give_the_same_losses():
    config = replace(SMALL, vocabulary=3, context=4)
    batch = torch.from_numpy(random_batch(config, 1).array)
    with torch.no_grad():
        losses = build_model(twin(), config).losses(*batch)
    assert (losses > 0).all()
    assert torch.equal(losses, backpropagate(build_parameters(twin(), config), *batch)[0])


def test_rows_that_pad_the_vocabulary_take_no_part():
    batch = torch.from_numpy(random_batch(SMALL, 2).array)
    parameters = build_parameters(twin(), SMALL)
    expected = backpropagate(parameters, *batch)
    table = parameters.weights().tokens
    assert len(table.master) > SMALL.vocabulary
    table.master[SMALL.vocabulary :] = table.gradient[SMALL.vocabulary :] = torch.nan

    torch.testing.assert_close(backpropagate(parameters, *batch), expected, rtol=0, atol=0)
    scores = logits(GPT2(parameters.ops, SMALL, parameters.weights()), *batch[:2])
    assert scores.shape == (2 * SMALL.context, SMALL.vocabulary)
    assert scores.isfinite().all()
