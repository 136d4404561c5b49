"""Joining the processes that `torchrun` has started, and leaving them again whatever happens to the others."""

import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from hotloop.errors import DeviceError, UserError
from hotloop.runtime.context import Context
from hotloop.runtime.device import find_device
from hotloop.training.options import Options
from hotloop.training.parallel import Distributed, Group, host_group

log = logging.getLogger("hotloop")

_SECONDS_TO_LEAVE = 20
_PEER_ENDED = "Another process of this run has ended. The same command resumes the run."


def _fresh_store(store: Any, rank: int, size: int) -> Any:
    """torchrun keeps its store over a restart, with the addresses of the dead in it. So rank 0 names a new part."""
    name = uuid.uuid4().hex
    if rank:
        store.set(f"hotloop asks {rank}", name)
        name = store.get(f"hotloop answers {name}").decode()
        store.set(f"{name} known to {rank}", "")
    for other in () if rank else range(1, size):
        while not store.check([f"{name} known to {other}"]):  # the question may still be a dead process's
            store.set(f"hotloop answers {store.get(f'hotloop asks {other}').decode()}", name)
            time.sleep(0.01)
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined, unused-ignore]


class _Watch(threading.Thread):
    """Ends this process if it lingers once any is leaving or dead. NCCL in a graph would wait for that one for ever."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._group, self.reason = host_group(), _PEER_ENDED
        self.leaving, self.over, self.left = threading.Event(), threading.Event(), threading.Event()

    def run(self) -> None:
        with suppress(RuntimeError):  # a connection has closed
            leaving = torch.zeros(())
            while not leaving:
                dist.all_reduce(leaving.fill_(self.leaving.wait(0.5)), group=self._group)
        self.over.set()
        if not self.left.wait(_SECONDS_TO_LEAVE):
            print(f"hotloop: {self.reason}", file=sys.stderr, flush=True)
            os._exit(1)


def _own_device(name: str | None) -> torch.device:
    device = find_device(name)
    if device.type == "cuda":
        if ":" not in str(name):
            device = find_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        elif int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            raise UserError(f"Each process needs a GPU of its own. Leave out --device {name}.")
        torch.cuda.set_device(device)
    return device


@contextmanager
def joined(options: Options) -> Iterator[tuple[Group, Context]]:
    """The group that the environment describes, if it does, and this process's context, entered."""
    launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
    device = _own_device(options.device) if launched else options.device
    with Context(device, seed=options.seed, checked=not options.graph) as context:
        if not launched:
            yield Group(), context
            context.drop_graphs()
            return
        level, ours = log.level, not dist.is_initialized()
        if ours:
            store, rank, size = next(rendezvous("env://"))
            backend = "nccl" if context.on_gpu else "gloo"
            dist.init_process_group(backend, store=_fresh_store(store, rank, size), rank=rank, world_size=size)
        group, watch = Distributed(), _Watch()
        watch.start()
        log.setLevel(logging.ERROR if group.rank else level)
        try:
            group.sum(context.empty(1).zero_())  # NCCL takes its memory now, before the free part is measured
            yield group, context
        except Exception as error:
            if isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error)):
                raise DeviceError(_PEER_ENDED) from error
            watch.reason = str(error)
            raise
        finally:
            log.setLevel(level)
            watch.leaving.set()
            context.drop_graphs()  # NCCL cannot shut down while graphs hold its work
            watch.over.wait()
            if ours:
                dist.destroy_process_group()
            watch.left.set()
            watch.join()
