"""Each feature, done once from start to finish through one of its interfaces. `interfaces.py` makes the table."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import hotloop
from benchmarks.measure import Measurement, command_line
from benchmarks.preparing import repeat
from benchmarks.serving import Server, from_clients, post, serving, streamed_tokens

NEW_TOKENS = 99
_CLIENTS = 61
_MORE_STEPS = 5  # by which a run is extended, to time resuming
_GREEDY = {"max_tokens": NEW_TOKENS, "temperature": 0}


class Amounts(NamedTuple):
    prepared: float  # megabytes of text or of rows
    trained: float  # megabytes, of which a twentieth is validated on
    steps: int
    evaluated: float  # megabytes
    passages: int  # of LAMBADA's kind
    pairs: int  # to score
    prompts: int


class Timing(NamedTuple):
    input: str
    total: float
    before: float | None = None  # seconds until the first step or token, or until the model is loaded
    after: float | None = None  # seconds after the last step
    rate: float | None = None  # of `unit` a second, between those two
    unit: str = "tokens"


class Clock:
    def __init__(self) -> None:
        self._began = time.perf_counter()

    def __call__(self) -> float:
        return time.perf_counter() - self._began

    def timing(self, given: str, count: float, unit: str = "tokens", before: float | None = None) -> Timing:
        total = self()
        return Timing(given, total, before, None, count / (total - (before or 0)), unit)


@dataclass
class Bench:
    """Every job gets files of its own, so that none finds its tokens in the cache."""

    folder: Path
    text: Path
    rows: Path
    model: Path
    size: str
    batch_tokens: int
    device: str
    closing: ExitStack
    _last_run: dict[tuple[str, Amounts], tuple[Path, dict[str, Any]]] = field(default_factory=dict)

    def _new(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), name)

    def _repeated(self, sample: Path, megabytes: float) -> Path:
        repeat(sample, path := self._new(sample.name), megabytes)
        return path

    def _written(self, name: str, lines: Sequence[str]) -> Path:
        (path := self._new(name)).write_text("\n".join(lines), encoding="utf-8")
        return path

    def _questions(self, count: int) -> list[str]:
        rows = map(json.loads, self.rows.read_text(encoding="utf-8").splitlines())
        return list(islice(cycle(" ".join(row["question"].split()[:70]) for row in rows), count))

    def _pairs(self, count: int) -> tuple[list[str], list[str]]:
        questions = self._questions(count)
        return [text[:-23] for text in questions], [text[-23:] for text in questions]

    def prepare(self, sample: Path, interface: str, amounts: Amounts) -> Timing:
        data, options = self._repeated(sample, amounts.prepared), {"out": self._new("out"), "tokenizer": self.model}
        clock = Clock()
        if interface == "Python":
            hotloop.prepare(data, **options)
        else:
            _output(command_line("prepare", data, **options))
        return clock.timing(f"{amounts.prepared:g} MB", amounts.prepared * 1000, "kB")

    def train(self, interface: str, amounts: Amounts) -> Timing:
        if earlier := self._last_run.get((interface, amounts)):
            shutil.rmtree(earlier[1]["out"], ignore_errors=True)
        options = {"out": self._new("run"), "size": self.size, "tokenizer": self.model, "steps": amounts.steps}
        self._last_run[interface, amounts] = run = self._repeated(self.text, amounts.trained), options
        return self._training(interface, *run)

    def resume(self, interface: str, amounts: Amounts) -> Timing:
        if (interface, amounts) not in self._last_run:
            self.train(interface, amounts)
        data, options = self._last_run[interface, amounts]
        options["steps"] += _MORE_STEPS
        return self._training(interface, data, options)

    def fine_tune(self, interface: str, amounts: Amounts) -> Timing:
        options = {"out": self._new("run"), "from_": self.model, "steps": amounts.steps}
        timing = self._training(interface, self._repeated(self.rows, amounts.trained), options)
        shutil.rmtree(options["out"])
        return timing

    def _training(self, interface: str, data: Path, options: dict[str, Any]) -> Timing:
        options = options | {"batch_tokens": self.batch_tokens, "device": self.device}
        log, ended = options["out"] / "metrics.jsonl", False

        def logged() -> list[bytes]:
            return log.read_bytes().splitlines() if log.exists() else []

        def first_step() -> float:
            while not ended and len(logged()) <= earlier:
                time.sleep(0.02)
            return clock()

        earlier, clock = len(logged()), Clock()
        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(first_step)
            try:
                if interface == "Python":
                    hotloop.train(data, **options)
                else:
                    _output(command_line("train", data, **options))
            finally:
                total, ended = clock(), True
        run, before = Measurement([json.loads(line) for line in logged()[earlier:]], 0), watching.result()
        given = f"{data.stat().st_size / 1e6:.2f} MB, {len(run.metrics)} steps"
        return Timing(given, total, before, total - before - run.seconds, run.tokens_per_second)

    def generate(self, interface: str, amounts: Amounts) -> Timing:
        prompts = self._questions(amounts.prompts)
        file, clock = self._written("prompts.txt", prompts), Clock()
        if interface == "Python":
            model = hotloop.load(self.model, device=self.device)
            model.generate(prompts[0], max_tokens=1)
            before = clock()
            model.generate(prompts, **_GREEDY)
        else:
            command = command_line("generate", self.model, file=file, device=self.device, **_GREEDY)
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
                wanted = len(prompts[0].encode()) + 1  # the prompt is printed first
                while wanted > 0 and (read := process.stdout.read(wanted)):
                    wanted -= len(read)
                before, errors = clock(), process.communicate()[1]
            _check(process.returncode, errors.decode())
        return clock.timing(f"{len(prompts):,} x {NEW_TOKENS} tokens", len(prompts) * NEW_TOKENS, before=before)

    def _evaluation(self, interface: str, data: Path, task: str, given: str, unit: str) -> Timing:
        clock, before = Clock(), None
        if interface == "Python":
            model, before = hotloop.load(self.model, device=self.device), clock()
            figures = model.evaluate(data, task=task)
        else:
            command = command_line("eval", self.model, data, task=task, json=True, device=self.device)
            figures = json.loads(_output(command))
        return clock.timing(given, figures[unit], unit, before)

    def perplexity(self, interface: str, amounts: Amounts) -> Timing:
        data = self._repeated(self.text, amounts.evaluated)
        return self._evaluation(interface, data, "perplexity", f"{amounts.evaluated:g} MB", "tokens")

    def lambada(self, interface: str, amounts: Amounts) -> Timing:
        data = self._written("lambada.jsonl", [json.dumps({"text": x}) for x in self._questions(amounts.passages)])
        return self._evaluation(interface, data, "lambada", f"{amounts.passages:,} passages", "examples")

    def score(self, interface: str, amounts: Amounts) -> Timing:
        contexts, continuations = self._pairs(amounts.pairs)
        if interface == "Python":
            clock = Clock()
            model, before = hotloop.load(self.model, device=self.device), clock()
            model.score(contexts, continuations)
        else:  # as lm-evaluation-harness asks
            texts, fields = self._questions(amounts.pairs), {"max_tokens": 0, "echo": True, "logprobs": 1}
            tasks = [partial(_answer, fields | {"prompt": texts[at : at + 16]}) for at in range(0, len(texts), 16)]
            server, clock, before = self._started[0], Clock(), None
            from_clients(server, 4, tasks)
        return clock.timing(f"{amounts.pairs:,} pairs", amounts.pairs, "pairs", before)

    @cached_property
    def _started(self) -> tuple[Server, float]:
        clock = Clock()
        server = self.closing.enter_context(serving(str(self.model), "--device", self.device))
        server.texts()
        return server, clock()

    def serve(self, _: str, __: Amounts) -> Timing:
        """The server then stays for the other jobs."""
        return Timing("until it answers", self._started[1])

    def one_request(self, _: str, amounts: Amounts) -> Timing:
        prompts = self._questions(min(amounts.prompts, 127))
        with self._started[0].connect() as connection:
            clock = Clock()
            tokens = _answer(_GREEDY | {"prompt": prompts}, connection)["usage"]["completion_tokens"]
            return clock.timing(f"{len(prompts):,} x {NEW_TOKENS} tokens", tokens)

    def stream(self, interface: str, amounts: Amounts) -> Timing:
        """One text. The model is loaded, and has generated before."""
        prompt, most = self._questions(1)[0], min(amounts.prompts * 10, 991)
        options = _GREEDY | {"max_tokens": most}
        if interface == "Python":
            model = hotloop.load(self.model, device=self.device)
            tokens, clock = len(model.complete([prompt], **options)[0].tokens), Clock()
            before, *_ = [clock() for _ in model.stream(prompt, **options)]
        else:
            with self._started[0].connect() as connection:
                clock = Clock()
                post(
                    connection, options | {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
                )
                response = connection.getresponse()
                first, before = response.readline(), clock()
                tokens = int(re.findall(rb'"completion_tokens":(\d+)', first + response.read())[-1])
        total = clock()
        return Timing(f"{tokens} tokens", total, before, None, tokens / total)

    def many_requests(self, _: str, amounts: Amounts) -> Timing:
        tasks = [partial(streamed_tokens, _GREEDY | {"prompt": x}) for x in self._questions(amounts.prompts + 6)]
        server, clock = self._started[0], Clock()
        tokens = sum(from_clients(server, min(_CLIENTS, len(tasks)), tasks))
        return clock.timing(f"{len(tasks):,} x {NEW_TOKENS} tokens", tokens)

    def jobs(self) -> list[tuple[str, Callable[[str, Amounts], Timing], Sequence[str]]]:
        """Each feature, with its interfaces."""
        local, remote = ("Python", "command"), ("Python", "HTTP")
        return [
            ("prepare text", partial(self.prepare, self.text), local),
            ("prepare rows", partial(self.prepare, self.rows), local),
            ("train", self.train, local),
            ("resume", self.resume, local),
            ("fine-tune", self.fine_tune, local),
            ("generate", self.generate, local),
            ("perplexity", self.perplexity, local),
            ("lambada", self.lambada, local),
            ("serve", self.serve, ["command"]),
            ("one request", self.one_request, ["HTTP"]),
            ("many requests", self.many_requests, ["HTTP"]),
            ("stream", self.stream, remote),
            ("score", self.score, remote),
        ]


def _check(status: int, errors: str) -> None:
    if status:
        raise RuntimeError(f"status {status}: {errors[-2000:]}")


def _output(command: list[str]) -> str:
    process = subprocess.run(command, capture_output=True, text=True)
    _check(process.returncode, process.stderr)
    return process.stdout


def _answer(body: dict[str, Any], connection: HTTPConnection) -> dict[str, Any]:
    post(connection, body)
    response = connection.getresponse()
    text = response.read().decode()
    _check(0 if response.status == 200 else response.status, text)
    return json.loads(text)
