"""From a recipe and its fit into memory to a step that is compiled, tuned and captured."""

from collections.abc import Callable

from hotloop.model.parameters import Parameters
from hotloop.ops.choice import check_fp8
from hotloop.ops.protocol import SMALL_BATCH
from hotloop.training.memory import Budget, Fit
from hotloop.training.optimizer import Optimizer
from hotloop.training.step import Step


def build_step(budget: Budget, fit: Fit, fill: Callable[[Parameters], None] | None = None) -> Step:
    """`fill` gives the parameters their first values. Without it they are zeros."""
    recipe, ops, group = budget.recipe, budget.ops, budget.group
    model = recipe.model
    share, micro_batch_tokens = budget.rows * model.context, fit.rows * model.context
    if budget.fp8:
        check_fp8(ops, model.width // model.heads, [micro_batch_tokens, share])
    own = group.layers_of(group.rank, model.layers)
    parameters = Parameters(model, ops, budget.fp8, budget.one_pass(fit), own=own, offload=fit.offload)
    if fill:
        fill(parameters)
    optimizer = Optimizer(parameters, recipe.weight_decay, recipe.clip, recipe.muon_lr is not None, group)
    defer = ops.context.on_gpu and micro_batch_tokens <= SMALL_BATCH
    return Step(optimizer, share, micro_batch_tokens, defer, fit.recompute)
