"""Every function against float64 PyTorch, forward and backward, with and without the kernels."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hotloop import functional
from hotloop.functional import devices
from library.calls import ALL, BF16, CALLS, FP16, FP32, LARGE, PLAIN, RANDOM, Call, op, packed, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def each(calls):
    return [pytest.param(call, dtype, id=f"{name}, {dtype}") for name, call in calls.items() for dtype in call.dtypes]


def converted(inputs, dtype):
    return [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]


def widened(inputs):
    return converted(inputs, torch.float64)


def assert_as_exact_as_pytorch(got, plain, exact):
    """Twice PyTorch's error in the same types, or twice that of a rounding."""
    for index, (ours, theirs, wanted) in enumerate(zip(got, plain, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        rounding = torch.finfo(ours.dtype).eps / (4 if ours.itemsize == 2 else 1) * wanted.norm()
        assert (ours - wanted).norm() <= 2 * max((theirs - wanted).norm(), rounding), index


def assert_matches(call, dtype, device):
    if device == "cuda":
        call.results(call.inputs(dtype, device, seed=1))  # what is checked is then played from a tape
    inputs = call.inputs(dtype, device)
    assert_as_exact_as_pytorch(call.results(inputs), call.results(inputs, PLAIN), call.results(widened(inputs), PLAIN))


@pytest.mark.parametrize(("call", "dtype"), each(CALLS))
def test_small(call, dtype, device):
    assert_matches(call, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("call", "dtype"), each(LARGE))
def test_large(call, dtype):
    assert_matches(call, dtype, "cuda")


@pytest.mark.parametrize("name", [name for name in CALLS | RANDOM if "frozen" not in name])
def test_gradients_match_finite_differences(name):
    call = (CALLS | RANDOM)[name]

    def function(*inputs):
        torch.manual_seed(0)
        return call.function(functional, *inputs)

    assert torch.autograd.gradcheck(function, call.inputs(torch.float64), fast_mode=True)


@st.composite
def stacks(draw, count, rows, columns):
    """How to cut a stack from flat memory: `as_strided`'s arguments."""
    flipped, unit = draw(st.booleans()), draw(st.sampled_from([1, 8]))
    lines, length = (columns, rows) if flipped else (rows, columns)
    line = -(-length // unit) * unit + unit * draw(st.integers(0, 2))
    matrix = draw(st.sampled_from([0, lines * line, lines * line + 3 * unit]))
    return (count, rows, columns), (matrix, 1, line) if flipped else (matrix, line, 1), unit * draw(st.integers(0, 1))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.data())
def test_batched_matmul_over_shapes_strides_and_transposes(kernels, monkeypatch, data):
    count, (m, n, k) = data.draw(st.integers(1, 3)), (data.draw(st.sampled_from([1, 7, 24, 136])) for _ in range(3))
    flip_a, flip_b, dtype = data.draw(st.booleans()), data.draw(st.booleans()), data.draw(st.sampled_from(ALL))
    alpha, beta = data.draw(st.sampled_from([(1, 0), (0.5, 0), (-2, 0.25)]))
    shapes = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n), (m, n)
    generator = torch.Generator().manual_seed(0)
    memory = torch.randn(3, 70_000, generator=generator).to(kernels, dtype)
    inputs = [
        flat.clone().as_strided(*data.draw(stacks(count, *shape))).requires_grad_()
        for flat, shape in zip(memory, shapes, strict=True)
    ]

    def results(ops, inputs):
        options = {"transpose_a": flip_a, "transpose_b": flip_b, "alpha": alpha, "beta": beta}
        return with_gradients(lambda a, b, c: ops.batched_matmul(a, b, c=c, **options), inputs)

    # Products this small would all go to cuBLAS.
    context, turn = devices.kernels_for(memory).context, data.draw(st.integers(0, 3))
    monkeypatch.setattr(context, "choose", lambda p: (names := list(p.candidates(context.facts)))[turn % len(names)])
    for ours, wanted in zip(results(functional, inputs), results(PLAIN, widened(inputs)), strict=True):
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(ours.double(), wanted, rtol=step, atol=step * (2 if dtype.itemsize == 2 else 64))


def test_batched_matmul_reads_strided_operands_in_place(kernels, monkeypatch):
    from hotloop.functional import launching

    read = []
    monkeypatch.setattr(launching, "matmul", lambda context, a, b, *_: read.extend([a, b]))
    a, b = torch.ones(9, 4, 17, device=kernels)[1:, :, 2:].transpose(0, 1), torch.ones(5, 20, device=kernels)[:, :15]
    functional.batched_matmul(a, b, transpose_b=True)
    assert [x.data_ptr() for x in read] == [a.data_ptr(), b.data_ptr()]


def test_batched_matmul_ignores_c_when_beta_is_zero(device):
    a = torch.ones(2, 8, 8, device=device)
    assert functional.batched_matmul(a, a, c=a * torch.nan).eq(8).all()


@pytest.mark.parametrize("dtype", ALL)
def test_dropout_keeps_its_share_and_backward_has_the_same_mask(dtype, device):
    x = torch.ones(3, 5001, dtype=dtype, device=device, requires_grad=True)
    out = functional.dropout(x.T, 0.25)
    out.sum().backward()
    assert out.unique().tolist() == torch.tensor([0, 4 / 3], dtype=dtype).tolist()
    assert abs(out.eq(0).float().mean() - 0.25) < 0.015
    assert torch.equal(x.grad, out.T)


def test_dropout_follows_the_seed(device):
    x, masks = torch.ones(999, device=device), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        masks.append([functional.dropout(x).tolist() for _ in range(2)])
    assert masks[0] == masks[1] != masks[2]
    assert masks[0][0] != masks[0][1]


def test_numpy_numbers_are_numbers(device):
    x = torch.ones(8, 8, dtype=BF16, device=device)
    assert functional.add(x, x, alpha=np.float32(2)).eq(3).all()
    assert functional.dropout(x, np.float32(0.5)).unique().tolist() == [0, 2]
    assert functional.linear_cross_entropy(x, x, x[0].long(), reduction="sum", ignore_index=np.int64(1)) == 0


def test_dropout_at_its_ends():
    x = torch.ones(5)
    assert functional.dropout(x, 0) is x and functional.dropout(x, training=False) is x
    assert functional.dropout(x, 1, inplace=True) is x and not x.any()


def test_dropout_kernel_has_the_plain_mask(kernels, monkeypatch):
    x, state = torch.ones(5000), torch.tensor([2**61 + 5, 2**50 + 2**31 + 9])
    got = torch.ops.hotloop.dropout(x.to(kernels), state.to(kernels), 0.3)
    monkeypatch.setattr(devices, "KERNELS", {})
    assert torch.equal(got.cpu(), torch.ops.hotloop.dropout(x, state, 0.3))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_dropout_has_one_mask_forward_and_backward(causal, kernels):
    """With values that are unit vectors, the output is the weights, and so shows the mask."""
    [qkv] = RANDOM["attention with dropout"].inputs(FP16, kernels)
    qkv = qkv.detach().repeat(1, 1, 1, 1, 5)[..., :72].div(2)
    qkv[:, :, 2] = torch.eye(70, 72)[:, None]

    def dropped(qkv):
        torch.manual_seed(0)
        return packed(functional, qkv, dropout_p=0.25, is_causal=causal)

    kept = dropped(qkv)[..., :70] != 0
    assert abs((kept.tril().sum() / torch.ones_like(kept).tril().sum()) - 0.75) < 0.02

    def plain(qkv):
        return packed(PLAIN, qkv, is_causal=causal, need_weights=True)[1] * kept / 0.75 @ qkv[:, :, 2].transpose(1, 2)

    inputs = [qkv.requires_grad_()]
    assert_as_exact_as_pytorch(
        *(with_gradients(*x) for x in [(dropped, inputs), (plain, inputs), (plain, widened(inputs))])
    )


def test_three_steps_are_exact_at_large_scores(device):
    q, k, v = (6 * x for x in CALLS["attention, causal, apart"].inputs(BF16, device))
    exact = PLAIN.attention(q.double(), k.double(), v.double(), need_weights=True)[1]
    torch.testing.assert_close(functional.attention(q, k, v, need_weights=True)[1].double(), exact, atol=2**-8, rtol=0)


@pytest.mark.parametrize("keys", [200, 300])
def test_causal_scores_are_the_same_in_strips(keys, kernels, monkeypatch):
    monkeypatch.setattr("hotloop.functional.weighing._SCORES_A_STRIP", 1)
    call = Call(op("attention", is_causal=True, need_weights=True), (2, 264, 16), *[(2, keys, 16)] * 2)
    assert_matches(call, BF16, kernels)


def test_mean_of_no_targets_is_nan_with_zero_gradients(device):
    x, weight, targets = CALLS["linear_cross_entropy"].inputs(BF16, device)
    loss = functional.linear_cross_entropy(x, weight, torch.full_like(targets, -100))
    loss.backward()
    assert loss.isnan() and not x.grad.any() and not weight.grad.any()


def test_ignored_row_does_not_reach_the_loss(device):
    x, weight, targets = (x.detach() for x in CALLS["linear_cross_entropy"].inputs(BF16, device))
    x[0], targets[0] = torch.nan, 0
    assert functional.linear_cross_entropy(x, weight, targets.clamp(min=0), ignore_index=0).isfinite()


def test_loss_is_the_same_without_gradients_and_in_pieces(device, monkeypatch):
    call = CALLS["linear_cross_entropy"]
    inputs = call.inputs(BF16, device)
    with torch.no_grad():
        alone = call.function(functional, *inputs)
    torch.testing.assert_close(alone, call.function(functional, *inputs).detach())
    for module in "runtime.shapes.", "ops.twin._":
        monkeypatch.setattr(f"hotloop.{module}LOGITS_AT_ONCE", 301 * 128)
    monkeypatch.setattr("hotloop.ops.twin._LOGITS_KEPT", 301 * 128)  # the twin's limit on a CPU
    assert_matches(call, BF16, device)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "gelu",
        "embedding",
        "layer_norm",
        "batched_matmul",
        "linear_gelu",
        "attention, causal",
        "attention, weights",
        "linear_cross_entropy",
    ],
)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_autocast_gives_the_types_that_it_gives_pytorch(name, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    call = CALLS[name]
    inputs = converted(call.inputs(BF16, device), dtype)  # so that autocast has nothing to round
    with torch.autocast(device, BF16):
        got, plain = call.results(inputs), call.results(inputs, PLAIN)
    if name == "attention, weights":  # on a GPU, autocast widens a softmax of its own
        plain[1] = plain[1].to(BF16)
    assert_as_exact_as_pytorch(got, plain, call.results(widened(inputs), PLAIN))
