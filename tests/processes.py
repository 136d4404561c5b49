"""Training runs in processes of their own, forked from a server that has PyTorch loaded, so that they start at once."""

import multiprocessing
import os
import socket
import time

import hotloop

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["hotloop.training.run"])


def _train(environment, data, out, options):
    os.environ.update(environment)
    options = dict(options)
    options |= options.pop("by_rank", {}).get(int(environment.get("RANK", 0)), {})
    options.pop("first", lambda: None)()
    try:
        hotloop.train(data, out=out, **options)
    except (hotloop.UserError, hotloop.DeviceError, KeyboardInterrupt) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None


def start(data, out, options, **environment):
    environment = {"HOTLOOP_CACHE": os.environ["HOTLOOP_CACHE"]} | {name: str(x) for name, x in environment.items()}
    process = PROCESSES.Process(target=_train, args=(environment, data, out, options), daemon=True)
    process.start()
    return process


def start_ranks(count, data, out, options):
    """As `torchrun` would."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    sizes = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return [start(data, out, options, RANK=rank, LOCAL_RANK=rank, **place, **sizes) for rank in range(count)]


def exit_codes(processes):
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def steps_logged(out):
    metrics = out / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
