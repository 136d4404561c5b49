"""Makes Triton's interpreter usable with bfloat16, which it stores as integers, truncates, and multiplies wrongly."""

import copy
import ctypes
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from hotloop.kernels.attention import problem
from hotloop.kernels.gemm import product

_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


def facts(gpu):
    """Few multiprocessors, so that persistent programs loop even on small cases."""
    return replace(gpu, multiprocessors=3)


def stand_in(patch):
    """Leaves out what does not run in the interpreter: Gluon and cuBLAS."""
    every = product.candidates
    patch.setattr(problem, "suits_hopper", lambda *_: False)
    patch.setattr(product, "candidates", lambda *key: {name: x for name, x in every(*key).items() if "triton" in name})
    _mend(patch)


class Compiled:
    """Stands in for a compiled kernel, which the interpreter does not have. Like one, it takes bare addresses."""

    function = packed_metadata = None

    def __init__(self, kernel, arguments):
        self._kernel, self._builders = kernel, [_builder(x) for x in arguments]

    def run(self, *given):
        grid, arguments = given[:3], given[9:]
        built = [build(x) for build, x in zip(self._builders, arguments, strict=False)]
        self._kernel[grid](*built, *arguments[len(built) :])


def _builder(like):
    """What makes an argument such as `like` from one that has addresses in place of its tensors."""
    if isinstance(like, torch.Tensor):
        shape, strides, dtype = like.shape, like.stride(), like.dtype
        memory = ctypes.c_char * (dtype.itemsize * (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))))
        return lambda address: torch.frombuffer(memory.from_address(address), dtype=dtype).as_strided(shape, strides)
    if isinstance(like, tuple):
        builders, make = [_builder(x) for x in like], getattr(like, "_make", tuple)
        return lambda parts: make([build(x) for build, x in zip(builders, parts, strict=True)])
    if isinstance(getattr(like, "base", None), torch.Tensor):
        build = _builder(like.base)

        def with_base(descriptor):
            descriptor = copy.copy(descriptor)
            descriptor.base = build(descriptor.base.data_ptr())
            return descriptor

        return with_base
    return lambda x: x


def _mend(patch):
    builder = interpreter.InterpreterBuilder
    patch_tensor, create_dot = interpreter._patch_lang_tensor, builder.create_dot
    masked_load, masked_store, times = builder.create_masked_load, builder.create_masked_store, tl.constexpr.__mul__

    def allow_loop_bounds(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def convert(values, source, target, rounding):
        wide = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8)).view(_TYPES[source]).float()
        if target.is_fp8():  # the GPU's conversion saturates
            limit = torch.finfo(_TYPES[target]).max
            wide = wide.clamp(-limit, limit)
        raw = wide.to(_TYPES[target]).view(torch.uint8).numpy()
        return raw.view(interpreter._get_np_dtype(target)).reshape(values.shape)

    def dot(self, a, b, *rest):
        a, b = (self.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return create_dot(self, a, b, *rest)

    def boolean(mask):
        """A scalar comparison keeps its operands' type, which spreads to any mask that it is part of."""
        return interpreter.TensorHandle(np.asarray(mask.data, bool), tl.int1)

    def load(self, pointers, mask, *rest, **options):
        return masked_load(self, pointers, boolean(mask), *rest, **options)

    def store(self, pointers, values, mask, *rest, **options):
        return masked_store(self, pointers, values, boolean(mask), *rest, **options)

    def multiply(constant, other):
        """As in the compiler, a constant times a tensor is a tensor."""
        return other * constant if isinstance(other, tl.tensor) else times(constant, other)

    def sort(x):
        """Triton's network of comparisons takes seconds here."""
        return tl.tensor(interpreter.TensorHandle(np.sort(x.handle.data), x.dtype), x.type)

    patch.setattr(tl, "sort", sort)
    patch.setattr(tl.constexpr, "__mul__", multiply)
    patch.setattr(builder, "create_masked_store", store)
    patch.setattr(builder, "create_masked_load", load)
    patch.setattr(interpreter, "_patch_lang_tensor", allow_loop_bounds)
    patch.setattr(interpreter, "_convert_float", convert)
    patch.setattr(builder, "create_dot", dot)
