import numpy as np
import pytest
import torch

from hotloop.training.muon import Muon
from support import SMALL, Trainer, assert_skips_bad_step, random_batch, relative_error, twin


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16)])
@pytest.mark.parametrize("size", [1e-5, 1e3])
def test_singular_values_end_near_one_and_directions_stay(shape, size):
    u, _, v = torch.linalg.svd(torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).double(), False)
    x = u * torch.from_numpy(np.geomspace(size / 30, size, 16)) @ v
    in_own_basis = u.mT @ Muon(twin(), torch.float64).orthogonalise(twin(), x) @ v.mT
    values = in_own_basis.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.25
    torch.testing.assert_close(in_own_basis, values.diag_embed())


def textbook_update(nesterov):
    x = nesterov / nesterov.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return x * max(1, x.shape[0] / x.shape[1]) ** 0.5


def test_matrices_move_as_the_textbook_says():
    trainer = Trainer(twin(), SMALL, rows=2, clip=1e9, muon=True)
    start = trainer.weights()

    def matrices(named):
        """As torch.nn.Linear holds them, with queries, keys and values apart."""
        chosen = {name: x.T for name, x in named.items() if name.startswith("h.") and x.dim() == 2}
        return [part for name, x in chosen.items() for part in x.chunk(3 if "c_attn" in name else 1)]

    expected = [x.clone() for x in matrices(start)]
    momenta = [torch.zeros_like(x) for x in expected]
    for seed in range(3):
        trainer.train(random_batch(SMALL, 2, seed), 0.0, 0.01)
        for x, momentum, gradient in zip(expected, momenta, matrices(trainer.gradients()), strict=True):
            x -= 0.01 * (0.1 * x + textbook_update(gradient + 0.95 * momentum.mul_(0.95).add_(gradient)))
    for first, ours, theirs in zip(matrices(start), matrices(trainer.weights()), expected, strict=True):
        assert relative_error(ours - first, theirs - first) < 1e-9
    assert torch.equal(trainer.weights()["wte.weight"], start["wte.weight"])  # AdamW's rate was 0


def test_step_with_a_gradient_that_is_not_finite_leaves_no_trace():
    trainers = (Trainer(twin(torch.bfloat16), SMALL, rows=2, muon=True) for _ in range(2))
    assert_skips_bad_step(*trainers, [random_batch(SMALL, 2, seed) for seed in range(3)])
