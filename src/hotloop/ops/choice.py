"""Which backend runs, and in which precision. Kernels are never left out without a word."""

import logging
import sys

import torch

from hotloop.errors import UserError
from hotloop.ops.protocol import DecodingOps, Layers, Ops
from hotloop.ops.twin import TwinOps
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.shapes import MAX_WIDTH

log = logging.getLogger("hotloop")

TRITON_RELEASES = ((3, 6), (3, 9))  # the oldest and the newest that the kernels are tested with


def largest_head_size(facts: Facts) -> int:
    return 128 if facts.shared_memory >= 96 * 1024 else 64


def choose_precision(facts: Facts, precision: str | None) -> torch.dtype:
    """The type of the activations. With fp8 that is bf16: only the operands of products are narrower."""
    has_bf16 = facts.capability >= 80
    if precision == "fp8" and facts.capability not in (89, 90):
        raise UserError(
            f"--precision fp8 needs a Hopper or Ada GPU (H100, L40S, RTX 4090), not this {facts.name}. Leave it out."
        )
    if precision == "bf16" and facts.capability and not has_bf16:
        raise UserError(f"{facts.name} has no bf16, which needs compute capability 8.0. Use --precision fp16.")
    name = precision or ("bf16" if has_bf16 else "fp16" if facts.capability else "fp32")
    return {"fp32": torch.float32, "fp16": torch.float16}.get(name, torch.bfloat16)


def machine_obstacle(facts: Facts) -> str | None:
    """Why the kernels cannot run on this device with what is installed, and the fix; or None if they can."""
    if facts.capability < 80:
        return f"the kernels need an NVIDIA GPU of compute capability 8.0 or more (Ampere, 2020), not this {facts.name}"
    try:
        import triton
    except ImportError:
        return "Triton is not installed (PyTorch's CUDA builds for Linux include it: reinstall torch)"
    if tuple(map(int, triton.__version__.split(".")[:2])) < TRITON_RELEASES[0]:
        return f"Triton {triton.__version__} is too old (upgrade torch to 2.11 or later, which brings Triton 3.6)"
    try:
        triton.runtime.driver.active.get_current_target()  # builds and links a small C module on first use
    except Exception as error:
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        cause = (str(error) or type(error).__name__).splitlines()[0][:200]
        return (
            f"Triton cannot build its launcher: {cause} (install gcc and {python}-dev, and "
            "if libcuda.so.1 is not found, set TRITON_LIBCUDA_PATH to its folder)"
        )
    return None


def model_obstacle(facts: Facts, dtype: torch.dtype, width: int, heads: int, inner: int = 0) -> str | None:
    if dtype != torch.bfloat16:
        return "the kernels compute in bf16 (use --precision bf16)"
    if width > MAX_WIDTH:
        return f"the kernels take widths up to {MAX_WIDTH}, not {width}"
    size, largest = width // heads, largest_head_size(facts)
    if size % 8 or size > largest:
        return f"the kernels need a head size (width / heads) that is a multiple of 8 up to {largest}, not {size}"
    if inner % 16:
        return f"the kernels need an MLP width that is a multiple of 16, not {inner}"
    return None


def choose_ops(
    context: Context, dtype: torch.dtype, width: int, heads: int, backend: str = "auto", inner: int = 0
) -> Ops:
    if backend == "torch" or (backend == "auto" and not context.on_gpu):
        return TwinOps(context, dtype)
    obstacle = machine_obstacle(context.facts) or model_obstacle(context.facts, dtype, width, heads, inner)
    if obstacle is None:
        from hotloop.ops.fused import FusedOps

        return FusedOps(context)
    if backend == "kernels":
        raise UserError(f"Cannot use --backend kernels: {obstacle}.")
    log.warning("Using plain PyTorch, which is slower: %s.", obstacle)
    return TwinOps(context, dtype)


def choose_decoding_ops(ops: Ops, layers: Layers, in_8_bits: bool) -> DecodingOps:
    """What makes single tokens, for a model whose passes run on `ops`."""
    if isinstance(ops, TwinOps):
        return ops
    from hotloop.ops.decoding import FusedDecodingOps

    return FusedDecodingOps(ops.context, layers, in_8_bits)


def check_fp8(ops: Ops, head_size: int, passes: list[int]) -> None:
    """`passes` are the tokens in each micro-batch. FP8 rows must start on 16 bytes in both layouts."""
    if isinstance(ops, TwinOps):
        raise UserError(
            "--precision fp8 runs only on hotloop's kernels, and they are not in use. Use --precision bf16."
        )
    if head_size % 16:
        raise UserError(f"--precision fp8 needs a head size that is a multiple of 16, not {head_size}. Use bf16.")
    if any(tokens % 16 for tokens in passes):
        raise UserError("--precision fp8 needs a multiple of 16 tokens in each pass. Make --context one, or use bf16.")
