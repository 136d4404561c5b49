"""Gluon building blocks: indices, Hopper's barriers and copy engine (TMA), and one spelling for all releases."""

from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor

# Triton 3.6 has only the second name of each pair.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_reinterpret = getattr(Shared, "reinterpret", None) or Shared._reinterpret

_TYPES = {
    torch.float32: gl.float32,
    torch.float16: gl.float16,
    torch.bfloat16: gl.bfloat16,
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.float8_e5m2: gl.float8e5,
}


@gluon.constexpr_function
def _only(axis: int, layout: Any, axes: int) -> Any:
    for other in reversed(range(axes)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr, AXES: gl.constexpr) -> gl.tensor:
    """0 to SIZE - 1 along one axis of a layout, and length 1 along the others."""
    x = gl.arange(0, SIZE, _only(AXIS, LAYOUT, AXES))
    for other in gl.static_range(AXES):
        if other != AXIS:
            x = x.expand_dims(other)
    return x


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    """An array of barriers. Each flips its phase after ARRIVALS arrivals, and `wait(barrier, p)` waits out phase p."""
    array = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(array.index(index), count=ARRIVALS)
    return array


@gluon.jit
def retire(arrays: gl.tuple) -> None:
    """Ends the life of barriers. A kernel in which one may go unused must do this last.

    The compiler gives an unused barrier's memory to a buffer, but the hardware still holds the barrier, and writes it
    back over that buffer when the GPU switches to another process.
    """
    for i in gl.static_range(len(arrays)):
        for index in gl.static_range(gl.constexpr(arrays[i].shape[0])):
            mbarrier.invalidate(arrays[i].index(index))


@gluon.jit
def buffers(source: Descriptor, COUNT: gl.constexpr) -> Shared:
    """An array of buffers for the tiles of `source`."""
    shape: gl.constexpr = [COUNT, 1, source.block_shape[1], source.block_shape[2]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def buffer(array: Shared, index: gl.tensor) -> Shared:
    """One of `buffers`, as a matrix."""
    return array.index(index).reshape([array.shape[2], array.shape[3]])


@gluon.jit
def drain(PENDING: gl.constexpr = 0) -> None:
    """Waits until all but the last PENDING stores have read their buffers. Only then may that memory be used again."""
    tma.store_wait(PENDING)
    sync_warps()  # only the warp that issued the stores has waited


@gluon.jit
def _flip(source: Shared, target: Shared) -> None:
    """Transposes an FP8 tile. Transposing loads move 16-bit pairs, so each thread then sorts 4 x 2 bytes by itself."""
    ROWS: gl.constexpr = source.shape[0]
    PAIRS: gl.constexpr = source.shape[1] // 2
    sync_warps()
    pairs = _as(source, gl.int16, [ROWS, PAIRS]).load(gl.BlockedLayout([4, 1], [4, 8], [gl.num_warps(), 1], [0, 1]))
    quads = pairs.reshape(ROWS // 4, 2, 2, PAIRS).permute(3, 0, 2, 1).split()
    a, b = quads[0].split()
    c, d = quads[1].split()
    left, right = gl.inline_asm_elementwise(
        """{ .reg .b32 x, y; mov.b32 x, {$2, $3}; mov.b32 y, {$4, $5};
        prmt.b32 $0, x, y, 0x6420; prmt.b32 $1, x, y, 0x7531; }""",
        "=r,=r,h,h,h,h", [a, b, c, d], (gl.int32, gl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    _as(target, gl.int32, [2 * PAIRS, ROWS // 4]).store(
        gl.join(left, right).permute(0, 2, 1).reshape(2 * PAIRS, ROWS // 4)
    )


@gluon.jit
def _as(view: Shared, DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> Shared:
    layout: gl.constexpr = gl.NVMMASharedLayout(view.layout.swizzle_byte_width, DTYPE.primitive_bitwidth)
    return _reinterpret(view, DTYPE, SHAPE, layout)


@gluon.jit
def send(leaving: gl.tuple, TURN: gl.constexpr) -> None:
    """Stores tiles through shared memory, using buffers by turns.

    Each is (descriptor, buffers, place, values). Without values, it is the transpose of the FP8 tile before it.
    """
    SLOT: gl.constexpr = TURN % leaving[0][1].shape[0]
    drain((leaving[0][1].shape[0] - 1) * len(leaving))
    for i in gl.static_range(len(leaving)):
        if len(leaving[i]) == 4:
            buffer(leaving[i][1], SLOT).store(leaving[i][3].to(leaving[i][0].dtype))
    for i in gl.static_range(len(leaving)):
        if len(leaving[i]) == 3:
            _flip(buffer(leaving[i - 1][1], SLOT), buffer(leaving[i][1], SLOT))
    fence_async_shared()  # the copy engine does not see ordinary writes without this
    sync_warps()
    for i in gl.static_range(len(leaving)):
        async_store(leaving[i][0], leaving[i][2], leaving[i][1].index(SLOT))


@gluon.jit
def column_sums(staging: Shared, slot: gl.constexpr) -> gl.tensor:
    """Of a tile that `send` has just staged, in its stored units.

    In registers a column is spread over all warps. Read back, each warp can take whole columns, and need not wait.
    """
    ACROSS: gl.constexpr = staging.shape[3] // (2 * gl.num_warps())
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [32 // ACROSS, ACROSS], [1, gl.num_warps()], [1, 0])
    return gl.sum(buffer(staging, slot % staging.shape[0]).load(layout).to(gl.float32), 0)


@gluon.constexpr_function
def product_layout(columns: int, operands: Any = gl.bfloat16, warps: int = 4) -> Any:
    """How a group of warps holds the result of its tensor-core products."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], instr_shape=[16, columns, 256 // operands.primitive_bitwidth])


@cache
def _swizzle(rows: int, columns: int, dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for([1, rows, columns], _TYPES[dtype])


def descriptor(matrices: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """As `tiles.tiles`, with the swizzle that the tensor cores read without bank conflicts."""
    return TensorDescriptor.from_tensor(matrices, [1, rows, columns], _swizzle(rows, columns, matrices.dtype))
