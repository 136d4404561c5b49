"""`hotloop tune`: builds the step that `train` would, which fills the cache, and shows what the tuner measured."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from hotloop import kernels
from hotloop.errors import UserError
from hotloop.ops.choice import choose_ops, choose_precision, machine_obstacle, model_obstacle
from hotloop.ops.twin import TwinOps
from hotloop.runtime.tuner import Tuner
from hotloop.training.building import build_step
from hotloop.training.config_file import with_config
from hotloop.training.describing import as_text, describe
from hotloop.training.joining import joined
from hotloop.training.memory import Budget, device_failures
from hotloop.training.options import Tuning
from hotloop.training.recipe import resolve, resolve_without_data

log = logging.getLogger("hotloop")

_CUBLAS = "cublas"


def tune(config: str | os.PathLike[str] | None = None, **given: Any) -> str | None:
    """The report; under torchrun, only on rank 0."""
    keywords = with_config(config, given)
    paths, _ = keywords.pop("data", None), keywords.pop("out", None)
    options = Tuning.of(keywords)
    if paths and options.vocabulary:
        raise UserError("With data, its tokenizer decides the vocabulary. Leave out --vocabulary.")
    with device_failures(), joined(options) as (group, context):
        dtype = choose_precision(context.facts, options.precision)
        with group.in_turn():
            recipe = resolve(paths, options)[0] if paths else resolve_without_data(options)
        model = recipe.model
        ops = choose_ops(context, dtype, model.width, model.heads, options.backend, model.mlp_width)
        if isinstance(ops, TwinOps):
            shape = (dtype, model.width, model.heads, model.mlp_width)
            why = machine_obstacle(context.facts) or model_obstacle(context.facts, *shape) or "--backend is torch"
            return None if group.rank else f"Nothing to tune, since plain PyTorch would run: {why}."
        budget = Budget(recipe, ops, group, options.precision == "fp8")
        fit = budget.fit(options)
        log.info(as_text(describe(budget, fit, None)))
        build_step(budget, fit)
        if group.rank:
            return None
        tuner = Tuner(context, kernels.SOURCES)
        timings = tuner.timings()
        return (
            f"{table({name: timings[name] for name in context.met}, context.plan)}\nThe times are kept in {tuner.path}."
        )


def table(timings: Mapping[str, Mapping[str, float]], plan: Mapping[str, str]) -> str:
    """`timings` are microseconds by problem and candidate. The slowest problem comes first, as does its winner."""
    problems = sorted(timings, key=lambda name: (-timings[name][plan[name]], name))
    rows = [("Problem", "  Candidate", "Time, us", "Ratio")]
    for problem in problems:
        times, winner = timings[problem], plan[problem]
        for name in sorted(times, key=lambda name: (name != winner, times[name])):
            figures = f"{times[name]:,.1f}", f"{times[name] / times[winner]:.2f}"
            rows.append((problem, f"* {name}", *figures) if name == winner else ("", f"  {name}", *figures))
    first, second, third = (max(len(row[column]) for row in rows) for column in range(3))
    lines = [f"{a:<{first}}  {b:<{second}}  {c:>{third}}  {d:>5}" for a, b, c, d in rows]
    open_to_cublas = [problem for problem in problems if _CUBLAS in timings[problem]]
    return "\n".join(lines) + (
        "\n\nA product is named count x m x n x k, layouts, types and epilogue. * marks the winner.\n"
        f"Of {len(problems)} problems, cuBLAS can do {len(open_to_cublas)}, "
        f"and won {sum(plan[problem] == _CUBLAS for problem in open_to_cublas)}."
    )
