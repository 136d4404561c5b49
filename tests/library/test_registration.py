"""The ops as PyTorch sees them: their registrations, and `torch.compile`."""

import subprocess
import sys
from functools import cache, partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop import functional
from library.calls import BF16, CALLS, RANDOM, with_gradients

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BACKWARD = [
    "attention_backward",
    "embedding_backward",
    "gelu_backward",
    "layer_norm_backward",
    "linear_gelu_backward",
    "softmax_backward",
    "times",
]
FORWARD = [
    "add",
    "attention",
    "attention_weights",
    "batched_matmul",
    "cast",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_gelu",
    "token_losses",
]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "hotloop":
            self.calls.setdefault(op.name().removeprefix("hotloop::"), args)
        return op(*args, **kwargs or {})


@cache
def first_calls():
    with Recording() as recording:
        for call in (CALLS | RANDOM).values():
            call.results(call.inputs(BF16, DEVICE))
    return recording.calls


def test_every_op_is_listed():
    assert sorted(first_calls()) == sorted(FORWARD + BACKWARD) == sorted(x for x in torch.ops.hotloop if x != "name")


@pytest.mark.parametrize("name", FORWARD + BACKWARD)
def test_opcheck(name):
    def fresh(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.detach().requires_grad_(name in FORWARD and x.dtype == BF16)

    results = torch.library.opcheck(getattr(torch.ops.hotloop, name), tuple(map(fresh, first_calls()[name])))
    assert set(results.values()) == {"SUCCESS"}


def together(names):
    """One function of all these calls, and its inputs."""
    inputs = [CALLS[name].inputs(BF16, DEVICE) for name in names]
    functions, counts = [partial(CALLS[name].function, functional) for name in names], [len(x) for x in inputs]

    def function(*tensors):
        outputs = []
        for each, count in zip(functions, counts, strict=True):
            made, tensors = each(*tensors[:count]), tensors[count:]
            outputs += made if isinstance(made, tuple) else [made]
        return tuple(outputs)

    return function, [x for each in inputs for x in each]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_without_a_break(dynamic):
    """On a CPU, without Inductor, which would need a C++ compiler."""
    torch.compiler.reset()
    names = [name for name in CALLS if "," not in name] + [
        "attention, causal",
        "attention, more keys",
        "attention, mask",
    ]
    function, inputs = together(names if dynamic else CALLS)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="inductor" if ON_GPU else "aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))


def test_compiled_dropout_is_fresh_each_time_and_the_same_in_backward():
    x = torch.ones(999, device=DEVICE, requires_grad=True)
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(lambda x: (functional.dropout(x), functional.dropout(x)), fullgraph=True, backend=backend)
    (first, second), (third, _) = compiled(x), compiled(x)
    assert not torch.equal(first, second) and not torch.equal(first, third)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_checkpointing_draws_the_same_mask():
    x = torch.ones(999, device=DEVICE, requires_grad=True)
    out = torch.utils.checkpoint.checkpoint(functional.dropout, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize("name", ["gelu", "layer_norm", "linear_gelu", "attention", "linear_cross_entropy"])
def test_second_derivatives_are_refused(name):
    x, *others = CALLS[name].inputs(BF16)
    with pytest.raises(RuntimeError, match=r"no autograd formula|second derivatives"):
        [slope] = torch.autograd.grad(CALLS[name].function(functional, x, *others).sum(), x, create_graph=True)
        slope.sum().backward()


def test_forward_mode_is_refused():
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(functional.gelu, (torch.ones(1),), (torch.ones(1),))


@pytest.mark.parametrize("name", [name for name in CALLS if "," not in name and name != "attention"])
def test_results_can_be_changed_in_place(name):
    inputs = CALLS[name].inputs(BF16, DEVICE)
    CALLS[name].function(functional, *inputs).add_(1).sum().backward()
    assert any(x.grad is not None for x in inputs)


def test_a_cpu_needs_no_triton():
    program = """import sys
sys.modules["triton"] = None
import hotloop, torch
print(hotloop.functional.gelu(torch.zeros(1)))"""
    environment = {"PYTHONPATH": ":".join(sys.path), "PATH": ""}
    assert "0." in subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


def test_ordinary_call_skips_the_dispatcher_but_a_watched_one_does_not(kernels):
    x = torch.ones(3, 8, device=kernels, requires_grad=True)
    functional.gelu(x)  # the first finds the kernels
    direct = functional.gelu(x)
    with Recording() as recording:
        watched = functional.gelu(x)
    assert type(direct.grad_fn) is not type(watched.grad_fn) and list(recording.calls) == ["gelu"]
    assert torch.equal(direct, watched)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (direct, watched)))
