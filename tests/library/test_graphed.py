"""`hotloop.graphed` does what the plain function does, call for call."""

import copy

import pytest
import torch

import hotloop
from hotloop import functional
from hotloop.graphing.surroundings import Gradients, Modes, Optimizers
from library.calls import BF16, CALLS, LARGE, with_gradients


def test_on_a_cpu_it_is_a_plain_call():
    def double(x, *, plus):
        """Twice."""
        return 2 * x + plus

    graphed, x = hotloop.graphed(double), torch.ones(2, requires_grad=True)
    for _ in range(3):
        graphed(x, plus=1).sum().backward()
    assert x.grad.tolist() == [6, 6]
    assert (graphed.__name__, graphed.__doc__) == ("double", "Twice.")


def counted(function):
    def call(*args, **kwargs):
        call.count += 1
        return function(*args, **kwargs)

    call.count = 0
    return call


def trainer(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cuda", BF16):
            loss = functional.dropout(functional.linear_gelu(x, model.weight, model.bias)).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.gpu
def test_training_leaves_the_bits_of_plain_calls():
    model, batches = (
        torch.nn.Linear(16, 16).cuda(),
        [torch.randn(n, 16, device="cuda") for n in [8, 8, 8, 5, 8, 5, 5, 8]],
    )
    twin = copy.deepcopy(model)
    step, runs = counted(trainer(model)), []
    for function in hotloop.graphed(step), trainer(twin):
        torch.manual_seed(0)
        runs.append(torch.stack([function(x) for x in batches]))
    assert torch.equal(*runs) and torch.equal(model.weight, twin.weight)
    assert step.count == 4  # a warm-up and a capture for each shape


@pytest.mark.gpu
def test_dropout_differs_between_replays():
    graphed, x = hotloop.graphed(functional.dropout), torch.ones(999, device="cuda")
    assert len({tuple(graphed(x).tolist()) for _ in range(5)}) == 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [name for name in CALLS if "," not in name] + ["attention, weights", "attention, causal"]
)
def test_every_function_can_be_captured(name):
    call = (CALLS | LARGE)[name]

    def function(*inputs):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        return with_gradients(lambda *x: call.function(functional, *x), leaves)

    graphed, inputs = hotloop.graphed(function), [x.detach() for x in call.inputs(BF16, "cuda")]
    for turn in range(3):
        rolled = [x.roll(turn) for x in inputs]
        torch.testing.assert_close(graphed(*rolled), function(*rolled), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_writes_to_arguments_reach_the_caller(mode):
    graphed = hotloop.graphed(lambda state, by: {"before": state["x"].add_(by) - state["same"] + by})
    with mode():
        x = torch.zeros(2, device="cuda")
        assert [graphed({"x": x, "same": x}, by)["before"][0].item() for by in [1, 1, 1, 2, 2, 1]] == [1, 1, 1, 2, 2, 1]
    assert x.tolist() == [8, 8]


@pytest.mark.gpu
def test_module_follows_its_weights_and_its_mode_under_autocast():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(1.0)).cuda(), torch.ones(8, device="cuda")
    graphed = hotloop.graphed(lambda x: model(x))
    for training in [True] * 3 + [False] * 4:
        with torch.no_grad(), torch.autocast("cuda", BF16):
            model.train(training)[0].weight += 1
            assert torch.equal(model(x), graphed(x))


@pytest.mark.gpu
def test_function_without_tensors_is_captured_if_given_a_context():
    x = torch.zeros((), device="cuda")
    functions = [counted(lambda: x.add_(1) is None) for _ in range(2)]
    for graphed in hotloop.graphed(functions[0]), hotloop.graphed(functions[1], hotloop.Context()):
        for _ in range(4):
            graphed()
    assert (x.item(), functions[0].count, functions[1].count) == (8, 4, 2)


@pytest.mark.gpu
def test_what_a_graph_cannot_do_is_refused():
    x, layer = torch.ones(8, device="cuda"), torch.nn.Linear(8, 8).cuda()
    waiting = hotloop.graphed(lambda x: x.sum().item())
    assert waiting(x) == 8
    with pytest.raises(hotloop.UserError, match="must not wait"):
        waiting(x)
    assert torch.rand(1, device="cuda").item() < 1  # the GPU and its generator still work
    with pytest.raises(hotloop.UserError, match="inside the function"):
        hotloop.graphed(layer)(x).sum().backward()
    for function, message in (lambda xs: xs.append(x), "changed a list"), (lambda xs: object(), "cannot return"):
        with pytest.raises(hotloop.TensorError, match=message):
            hotloop.graphed(function)([x])
    writing = hotloop.graphed(lambda x, part: x.add_(1) + part.sum())
    writing(x, x[:2])
    with pytest.raises(hotloop.TensorError, match="shares memory"):
        writing(x, x[:2])
    for arguments, message in [((x, x.cpu()), "Move it"), ((x, object()), "cannot take"), ((layer.bias, x), "Detach")]:
        with pytest.raises(hotloop.TensorError, match=message):
            hotloop.graphed(torch.add)(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("zeroing", ["outside", "inside", "accumulating"])
def test_optimizer_outside_gets_each_calls_gradients(zeroing):
    batches, weights = [torch.randn(n, 8, device="cuda") for n in [4, 4, 4, 3, 3, 4, 3, 4]], []
    for wrap in hotloop.graphed, lambda function: function:
        weight = torch.ones(8, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.01)

        def backward(x, weight=weight, optimizer=optimizer):
            if zeroing == "inside":
                optimizer.zero_grad()
            (x @ weight).square().mean().backward()

        function = wrap(backward)
        for index, x in enumerate(batches):
            function(x)
            if zeroing != "accumulating" or index % 2:
                optimizer.step()
                if zeroing != "inside":
                    optimizer.zero_grad(set_to_none=zeroing == "outside")
        weights.append(weight)
    assert torch.equal(*weights)


@pytest.mark.gpu
def test_schedule_works_on_a_rate_that_is_a_tensor():
    weight, x = torch.zeros(1, device="cuda", requires_grad=True), torch.ones(1, device="cuda")
    optimizer = torch.optim.Adam([weight], torch.tensor(1.0, device="cuda"), capturable=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = hotloop.graphed(lambda x: (optimizer.zero_grad(), (weight @ x).backward(), optimizer.step()))
    for _ in range(4):
        step(x)
        schedule.step()
    assert weight.item() == pytest.approx(-1.875, rel=1e-4)


def test_stale_optimizer_is_noticed():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    with Optimizers() as noted:
        optimizer.step()
    noted.check()
    optimizer.param_groups[0]["lr"] = 0.2
    with pytest.raises(hotloop.UserError, match="make the learning rate a tensor"):
        noted.check()
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(hotloop.UserError, match="was loaded"):
        noted.check()


def test_gradients_are_bound_again_and_a_changed_start_is_noticed():
    fresh, added = (torch.ones(1, requires_grad=True) for _ in range(2))
    added.grad = torch.zeros(1)
    with Gradients() as noted:
        (fresh + added).backward()
    noted.check()
    noted.bind()
    assert fresh.grad.item() == 1
    for _ in range(2):
        with pytest.raises(hotloop.UserError, match="set_to_none=False"):
            noted.check()
        fresh.grad = added.grad = None


def test_switching_any_module_is_noticed():
    model = torch.nn.Sequential(torch.nn.Dropout())
    modes = Modes()
    model[0].eval()
    assert len(modes.switched()) == 1
    model.train()
    assert not modes.switched()
