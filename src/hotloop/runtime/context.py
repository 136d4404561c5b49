"""The context: everything that hotloop holds on one device, and the one door through which kernels are launched."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from hotloop.errors import DeviceError, UserError
from hotloop.runtime.compiling import CORES, Postponed, fill_cache
from hotloop.runtime.device import Facts, find_device
from hotloop.runtime.graphs import capture


class Context:
    """Owns a device's streams, workspace, random state and tuned plan. `with` makes its device and stream current.

    With `checked`, each launch is waited for, so that a fault is reported under the name of the kernel that caused
    it. `facts` stands in for the device's own, to compile or interpret kernels for a GPU that is not there.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        *,
        seed: int = 0,
        checked: bool = False,
        facts: Facts | None = None,
    ) -> None:
        self.device = find_device(device)
        self.facts = facts or Facts.of(self.device)
        self.checked = checked
        self.on_gpu = self.device.type == "cuda"
        self.seed = seed
        self.plan: dict[str, str] = {}  # the name of a problem -> the name of the candidate that solves it
        self.met: set[str] = set()  # the names of the problems that have come up
        self.untuned: set[Any] = set()  # those problems that are not in the plan
        if self.on_gpu:
            self.stream = torch.cuda.Stream(self.device, priority=-1)
            self.side_stream = torch.cuda.Stream(self.device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._in_use_aside: list[object] = []
        self._earlier_aside: tuple[torch.cuda.Event, list[object]] | None = None
        self._rehearsed: set[Any] | None = None
        self._entered: list[ExitStack] = []

    @cached_property
    def random(self) -> Tensor:
        """The Philox seed and offset. Made on first use, so that a context can be made while a graph is captured."""
        return torch.tensor([self.seed, 0], dtype=torch.int64, device=self.device)

    def __enter__(self) -> Self:
        stack = ExitStack()
        if self.on_gpu:
            outer = torch.cuda.current_stream(self.device)
            self.stream.wait_stream(outer)
            stack.callback(outer.wait_stream, self.stream)
            stack.enter_context(self.on_device())
            stack.enter_context(torch.cuda.stream(self.stream))
        self._entered.append(stack)
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    def on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self.on_gpu else nullcontext()

    def raw_stream(self) -> int:
        """The current stream as the driver knows it. The public way there first makes a `Stream`, which is slow."""
        return torch._C._cuda_getCurrentRawStream(self.device.index) if self.on_gpu else 0

    def capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Uninitialised memory. Inside `graph` it is scratch from the workspace."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def graph(self, work: Callable[[], object]) -> Callable[[], None]:
        """Captures `work` as a CUDA graph, and returns what replays it. Call both inside `with`.

        All graphs of a context take their scratch memory from one workspace. That is safe because they run one after
        another and keep nothing there: `work` must leave its results in tensors that were made beforehand.
        """
        if not self.on_gpu:
            raise UserError("Context.graph needs a GPU. Use hotloop.graphed, which is a plain call on a CPU.")
        self._graphs.append(capture(work, self._graphs[0].pool() if self._graphs else None))
        return self._graphs[-1].replay

    def drop_graphs(self) -> None:
        """Frees the workspace. The graphs made so far cannot be replayed afterwards."""
        if self._graphs:
            torch.cuda.synchronize(self.device)
            while self._graphs:
                self._graphs.pop().reset()
            torch.cuda.empty_cache()

    def reserve(self, count: int) -> Tensor:
        """Takes `count` Philox offsets, from the current one on, and returns a row [seed, offset] for each.

        This happens on the device, so each replay of a graph takes fresh offsets.
        """
        states = self.random.repeat(count, 1)
        states[:, 1].add_(torch.arange(count, device=self.device))
        self.random[1:].add_(count)
        return states

    def choose(self, problem: Any) -> str:
        """The planned candidate for a problem. An untuned one gets its first, and is noted for the tuner."""
        self.met.add(problem.name)
        candidates = list(problem.candidates(self.facts))
        if self.plan.get(problem.name) not in candidates:  # a checkpoint's plan may be from another release
            self.plan.pop(problem.name, None)
            self.untuned.add(problem)
        return self.plan.get(problem.name) or str(candidates[0])

    def resident_grid(self, work: int, per_multiprocessor: int = 1) -> int:
        """How many programs to launch if all are to run at once, and to share `work` items by looping."""
        return min(work, per_multiprocessor * self.facts.multiprocessors)

    @contextmanager
    def aside(self, *inputs: object) -> Iterator[None]:
        """Runs the block on the side stream, after what is queued so far. Its results are there after `join`.

        `inputs` are kept alive until then: the allocator would hand their memory out again while it is being read.
        """
        if not self.on_gpu:
            yield
            return
        self.side_stream.wait_stream(torch.cuda.current_stream(self.device))
        self._in_use_aside.append(inputs)
        with torch.cuda.stream(self.side_stream):
            yield

    def join(self) -> None:
        """Makes the current stream wait for everything that was started with `aside`."""
        self.join_late()
        self.join_late()

    def join_late(self) -> None:
        """Waits only for what was started before the last call, which by now has long finished. Frees its inputs."""
        if self._earlier_aside:
            torch.cuda.current_stream(self.device).wait_event(self._earlier_aside[0])
        self._earlier_aside = (self.side_stream.record_event(), self._in_use_aside) if self._in_use_aside else None
        self._in_use_aside = []

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
        """Launches a Triton or Gluon kernel on this context's device. Returns its compiled form."""
        options["enable_fp_fusion"] = True  # Triton's default depends on its release
        try:
            with self.on_device():
                if self._rehearsed is not None:
                    self._rehearsed.add(kernel.warmup(*args, grid=grid, **options))
                    return None
                compiled = kernel[grid](*args, **options)
                if self.checked and self.on_gpu and not self.capturing():
                    torch.cuda.synchronize()
                return compiled
        except Exception as error:
            raise DeviceError(f"{kernel.__name__} failed on {self.device}: {error}") from error

    def rehearse(self, work: Callable[[], object]) -> None:
        """Calls `work`, compiling and loading its kernels on all cores instead of launching them.

        What `work` does through PyTorch still happens, on undefined values; the random state is put back. A kernel
        that cannot be built is passed over here, and fails under its own name if it is ever launched.
        """
        from triton import AsyncCompileMode, FutureKernel
        from triton.runtime import driver

        def build_launcher(kernel: Any) -> Any:
            compiled = kernel.result() if isinstance(kernel, FutureKernel) else kernel
            driver.active.launcher_cls(compiled.src, compiled.metadata)  # which leaves it in Triton's cache
            return compiled

        random = self.random.clone()
        rehearsed = self._rehearsed = set()
        try:
            compilations = Postponed()
            with ThreadPoolExecutor(CORES) as threads, AsyncCompileMode(compilations, ignore_errors=True):
                try:
                    work()
                    if self.untuned:  # a new shape or a new machine, so much is probably not in Triton's cache
                        fill_cache([job for job, _ in compilations.jobs])
                finally:
                    compilations.run_on(threads)  # leaving the mode waits for every one of them
                built = wait([threads.submit(build_launcher, kernel) for kernel in rehearsed]).done
            # One at a time. Triton 3.6's launchers share a module's name, and threads could get each other's.
            with self.on_device():
                for future in built:
                    with suppress(Exception):
                        _ = future.result().run
        finally:
            self._rehearsed = None
            self.random.copy_(random)
