"""Gluon building blocks for Hopper: barriers, copies by the copy engine (TMA), and one spelling for all releases."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from hotloop.kernels.tiles import stacked

Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor

# Triton 3.6 has only the second name of each pair.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier

_TYPES = {torch.bfloat16: gl.bfloat16, torch.float32: gl.float32}


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    """An array of barriers. Each flips its phase after ARRIVALS arrivals, and `wait(barrier, p)` waits out phase p."""
    array = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(array.index(index), count=ARRIVALS)
    return array


@gluon.jit
def buffers(source: Descriptor, COUNT: gl.constexpr) -> Shared:
    """An array of buffers for the tiles of `source`."""
    return gl.allocate_shared_memory(
        source.dtype, [COUNT, 1, source.block_shape[1], source.block_shape[2]], source.layout
    )


@gluon.jit
def matrix(array: Shared, index: gl.tensor) -> Shared:
    """One of `buffers`, without its leading axis."""
    return array.index(index).reshape([array.shape[2], array.shape[3]])


@gluon.jit
def send(
    target: Descriptor, at: gl.tuple, tile: gl.tensor, staging: Shared, slot: gl.constexpr, PENDING: gl.constexpr
) -> None:
    """Stores a tile through a staging buffer, once at most PENDING earlier stores are still reading theirs."""
    if PENDING is not None:
        tma.store_wait(PENDING)
        sync_warps()  # only the warp that issued those stores has waited
    matrix(staging, slot).store(tile.to(target.dtype))
    fence_async_shared()  # the copy engine does not see ordinary writes without this
    sync_warps()
    async_store(target, at, staging.index(slot))


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    """How a group of four warps holds the result of its tensor-core products."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


def descriptor(matrices: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """As `tiles.tiles`, with the swizzle that the tensor cores read without bank conflicts."""
    block = [1, rows, columns]
    layout = gl.NVMMASharedLayout.get_default_for(block, _TYPES[matrices.dtype])
    return TensorDescriptor.from_tensor(stacked(matrices), block, layout)
