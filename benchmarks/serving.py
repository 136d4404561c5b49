"""`hotloop serve` under load: its rate beside the engine's own, and a soak with its memory (Linux only).

python -m benchmarks.serving rate MODEL [--clients N] [--requests N] [--tokens N] [--device DEVICE]
python -m benchmarks.serving soak MODEL [--clients N] [--requests N] [--device DEVICE]
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from itertools import chain
from pathlib import Path
from typing import Any

import hotloop
from hotloop.serving.options import KEY_VARIABLE

Json = dict[str, Any]

_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_VALID: list[Json] = [
    {},
    _STREAM,
    _STREAM | {"n": 2, "stop": ["e ", "\n"]},
    {"prompt": ["one", "two"], "seed": 1, "top_p": 0.9},
    {"prompt": [[1, 2, 3]], "temperature": 0, "echo": True, "logprobs": 2},
]
_MALFORMED = [
    b'{"prompt": "cut',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "n": 1000}',
    b'{"prompt": "a", "presence_penalty": 1}',
    json.dumps({"prompt": [1] * 50_000}).encode(),
]


@dataclass
class Server:
    port: int
    pid: int = 0

    def connect(self) -> "closing[HTTPConnection]":
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=600))

    def texts(self) -> int:
        with self.connect() as connection:
            connection.request("GET", "/health")
            return json.load(connection.getresponse())["texts"]

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + 60
        while self.texts():
            if time.monotonic() > deadline:
                raise TimeoutError("The server still holds texts, though no client waits for them.")
            time.sleep(0.01)

    def mib(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@contextmanager
def serving(model: str, *flags: str, log: Callable[[str], object] = sys.stderr.write) -> Iterator[Server]:
    """The real command, on a free port and without a key. `log` gets what it writes once it is ready."""
    command = [sys.executable, "-m", "hotloop", "serve", model, "--port", "0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=lambda: [log(line) for line in process.stderr])
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/v1", said)):
                said += (line := process.stderr.readline())
                if not line:
                    raise RuntimeError(f"The server did not start:\n{said}")
            reader.start()
            yield Server(int(address[1]), process.pid)
        finally:
            process.terminate()
            if reader.ident:
                reader.join()


def post(connection: HTTPConnection, body: Json | bytes) -> None:
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", "/v1/completions", raw, {"Content-Type": "application/json"})


def events(response: HTTPResponse) -> list[bytes]:
    return [event.removeprefix(b"data: ") for event in response.read().split(b"\n\n")[:-1]]


def from_clients[T](server: Server, clients: int, tasks: Sequence[Callable[[HTTPConnection], T]]) -> list[T]:
    """Each client keeps its connection, and takes the next task when it has finished one."""
    pending = iter(tasks)

    def client(_: int) -> list[T]:
        with server.connect() as connection:
            return [task(connection) for task in pending]

    with ThreadPoolExecutor(clients) as pool:
        return list(chain.from_iterable(pool.map(client, range(clients))))


def streamed_tokens(body: Json, connection: HTTPConnection) -> int:
    post(connection, body | _STREAM)
    return json.loads(events(connection.getresponse())[-2])["usage"]["completion_tokens"]


def _tokens_per_second(work: Callable[[], int]) -> float:
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


def rate(model: str, device: str | None, clients: int, requests: int, tokens: int) -> None:
    """The engine is given all prompts at once, so it never waits. The two take turns; the first round warms up."""
    generator = random.Random(0)
    prompts = [[generator.randrange(64) for _ in range(16)] for _ in range(requests)]
    sampling = {"max_tokens": tokens, "temperature": 1.0, "seed": 0}
    tasks = [partial(streamed_tokens, sampling | {"prompt": prompt}) for prompt in prompts]
    engine = hotloop.load(model, device=device, slots=clients)
    with serving(model, "--slots", str(clients), *(["--device", device] if device else [])) as server:
        rounds = [
            (
                _tokens_per_second(lambda: sum(len(piece.tokens) for piece in engine.complete(prompts, **sampling))),
                _tokens_per_second(lambda: sum(from_clients(server, clients, tasks))),
            )
            for _ in range(4)
        ][1:]
    rows = [*enumerate(rounds, 1), ("median", tuple(map(statistics.median, zip(*rounds, strict=True))))]
    print(f"| Round | Engine, tokens/s | HTTP, {clients} streaming clients | Share |\n|---|---|---|---|")
    for name, (own, served) in rows:
        print(f"| {name} | {own:,.0f} | {served:,.0f} | {served / own:.0%} |")


def _valid(body: Json, connection: HTTPConnection) -> str:
    post(connection, body)
    response = connection.getresponse()
    answers = events(response)[:-1] if body.get("stream") else [response.read()]
    choices = [choice for answer in answers for choice in json.loads(answer).get("choices", [])]
    wanted = body.get("n", 1) * (1 if isinstance(body["prompt"], str) else len(body["prompt"]))
    finished = sorted(choice["index"] for choice in choices if choice["finish_reason"])
    return "answered" if response.status == 200 and finished == list(range(wanted)) else "wrong"


def _malformed(body: bytes, connection: HTTPConnection) -> str:
    post(connection, body)
    response = connection.getresponse()
    return "refused" if "error" in json.load(response) and response.status == 400 else "wrong"


def _leaving(stream: bool, connection: HTTPConnection) -> str:
    post(connection, {"prompt": "Once", "max_tokens": 1000, "stream": stream})
    if stream:
        with connection.getresponse() as response:
            response.readline()
    connection.close()  # its next request opens another
    return "left"


def mixed_requests(count: int, seed: int) -> list[Callable[[HTTPConnection], str]]:
    """Seven in ten are valid. Each returns "answered", "refused" or "left" if it went as it should, else "wrong"."""
    generator = random.Random(seed)

    def task() -> Callable[[HTTPConnection], str]:
        if (share := generator.random()) < 0.15:
            return partial(_malformed, generator.choice(_MALFORMED))
        if share < 0.3:
            return partial(_leaving, generator.random() < 0.5)
        plain = {"prompt": "Once upon a time"[: generator.randrange(17)], "max_tokens": generator.randrange(33)}
        return partial(_valid, plain | generator.choice(_VALID))

    return [task() for _ in range(count)]


def soak(model: str, device: str | None, clients: int, requests: int) -> None:
    outcomes: Counter[str] = Counter()
    with serving(model, *(["--device", device] if device else [])) as server:
        print("| Requests | Answered | Refused | Left | Wrong | Server, MiB |\n|---|---|---|---|---|---|")
        for part in range(9):
            if part:
                count = requests * part // 8 - outcomes.total()
                outcomes.update(from_clients(server, clients, mixed_requests(count, part)))
            server.wait_until_idle()
            counts = " | ".join(f"{outcomes[name]:,}" for name in ("answered", "refused", "left", "wrong"))
            print(f"| {outcomes.total():,} | {counts} | {server.mib():,.1f} |", flush=True)
    if outcomes["wrong"]:
        raise SystemExit("Some requests got a wrong answer.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run, counts in (rate, {"requests": 1024, "tokens": 256}), (soak, {"requests": 2000}):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("model", metavar="MODEL")
        command.add_argument("--device")
        for name, default in (counts | {"clients": 64}).items():
            command.add_argument(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
