"""How many windows to take in one pass, and the refusal of what cannot fit."""

from hotloop.errors import UserError
from hotloop.model.parameters import count_parameters
from hotloop.ops.protocol import Ops
from hotloop.ops.twin import TwinOps
from hotloop.runtime.device import available_memory
from hotloop.training.recipe import Recipe

_GIB = 2**30
MAX_BATCH_TOKENS = 2**26
MAX_PASS_TOKENS = 2**21  # well inside what a launch grid can count


def _needed(recipe: Recipe, ops: Ops, rows: int) -> int:
    """Roughly, in bytes: up to 20 a parameter, 16 activations a token, layer and unit of width, and scratch."""
    model, size = recipe.model, ops.dtype.itemsize
    tokens = rows * model.context
    a_layer = 16 * model.width * size
    if isinstance(ops, TwinOps):
        a_layer += 2 * model.width * size + (10 * model.heads * model.context if model.dropout else 0)
    logits = min(tokens * model.padded_vocabulary * size, 2 * _GIB)
    muon = 0 if recipe.muon_lr is None else 20 * model.layers * model.width**2 * size
    return 20 * count_parameters(model) + muon + tokens * (model.layers + 2) * a_layer + logits


def micro_batch_rows(recipe: Recipe, ops: Ops, micro_batch_tokens: int | None) -> int:
    context, available = recipe.model.context, available_memory(ops.context.device)
    if recipe.batch_tokens > MAX_BATCH_TOKENS:
        raise UserError(f"A step takes at most {MAX_BATCH_TOKENS:,} tokens. Lower --batch-tokens or --context.")
    if micro_batch_tokens is None:
        # Beyond these sizes a pass gets no faster. Passes are made as equal as they can be.
        most = max((32768 if ops.context.on_gpu else 4096) // context, 1)
        while most > 1 and _needed(recipe, ops, most) > 0.85 * available:
            most -= 1
        rows = -(-recipe.rows // -(-recipe.rows // most))
    elif not (rows := min(micro_batch_tokens // context, recipe.rows)):
        raise UserError(
            f"--micro-batch-tokens {micro_batch_tokens} is less than one window of {context} tokens. "
            "Raise it, or lower --context."
        )
    if rows * context > MAX_PASS_TOKENS:
        raise UserError(f"A pass takes at most {MAX_PASS_TOKENS:,} tokens. Lower --micro-batch-tokens or --context.")
    if (needed := _needed(recipe, ops, rows)) > available:
        fix = (
            "Lower --micro-batch-tokens" if _needed(recipe, ops, 1) < available else "Use a smaller model or --context"
        )
        raise UserError(
            f"This run needs about {needed / _GIB:,.1f} GiB, "
            f"and {ops.context.device} has {available / _GIB:,.1f}. {fix}."
        )
    return rows
