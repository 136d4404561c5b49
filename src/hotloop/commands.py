"""What each command does with its arguments, and what it prints. Each imports PyTorch only when it runs."""

import logging
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import fields
from json import dumps
from pathlib import Path
from typing import Any

import hotloop
from hotloop.data.reading import read_lines
from hotloop.errors import UserError
from hotloop.inference.options import Evaluation, Loading, Sampling
from hotloop.serving.options import Serving

log = logging.getLogger("hotloop")


def _take_loading(options: dict[str, Any]) -> dict[str, Any]:
    return {each.name: options.pop(each.name) for each in fields(Loading) if each.name in options}


def _train(**arguments: Any) -> None:
    run = hotloop.train(**arguments)
    if not run.rank:
        print(run)


def _prepare(**arguments: Any) -> None:
    print(hotloop.prepare(**arguments))


def _lines(file: str) -> list[str]:
    """Those that are not blank. `-` is standard input."""
    if file != "-":
        return list(filter(str.strip, read_lines(Path(file).expanduser())))
    try:
        return list(filter(str.strip, (line.decode("utf-8-sig") for line in sys.stdin.buffer.read().splitlines())))
    except UnicodeDecodeError as error:
        raise UserError("Standard input is not UTF-8 text. Convert it to UTF-8.") from error


def _prompts(given: list[str], file: str | None) -> list[str]:
    if given == ["-"] or not (given or file or sys.stdin.isatty()):
        given = _lines("-")
    if file:
        given = given + _lines(file)
    if not given:
        raise UserError("There is no prompt. Give some after MODEL, or a line each in --file or on standard input.")
    return given


def _generate(model: str, prompts: list[str], file: str | None, json: bool, **options: Any) -> None:
    from hotloop.inference.request import Piece

    loading = _take_loading(options)
    sampling, prompts = Sampling.of(options), _prompts(prompts, file)
    loaded = hotloop.load(model, **loading)
    pieces = _in_order(loaded.pieces(prompts, sampling))
    cut_short = 0
    for index, prompt in enumerate(prompts):
        if not json:
            print("\n" * bool(index) + prompt, end="\n" if loaded.answers(prompt, sampling) else "", flush=True)
        own: list[Piece] = []
        while not (own and own[-1].finish_reason):
            own.append(next(pieces))
            if not json:
                print(own[-1].text, end="", flush=True)
        whole = Piece.joined(own)
        line = {"prompt": prompt, "text": whole.text, "tokens": whole.tokens, "finish_reason": whole.finish_reason}
        print(dumps(line) if json else "", flush=True)
        cut_short += whole.finish_reason == "length" and len(whole.tokens) < sampling.max_tokens
    if cut_short:
        which = f", in {cut_short:,} of {len(prompts):,} texts" * (len(prompts) > 1)
        log.warning(f"The model's context was full before --max-tokens{which}.")


def _in_order(pieces: Iterator[tuple[int, Any]]) -> Iterator[Any]:
    """All pieces of the first prompt as they come, then those of the second, and so on."""
    early: dict[int, deque[Any]] = defaultdict(deque)
    current = 0
    for index, piece in pieces:
        early[index].append(piece)
        while early[current]:
            yield (due := early[current].popleft())
            current += due.finish_reason is not None


def _evaluate(model: str, data: list[str], json: bool, **options: Any) -> None:
    loading = _take_loading(options)
    Evaluation.of(options)  # refuses a bad option before the wait for the model
    figures = hotloop.load(model, **loading).evaluate(data, **options)
    if json:
        print(dumps(figures))
        return
    for name, value in figures.items():
        shown = f"{value:,.4f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value
        print(f"{name.replace('_', ' '):<23}{shown}")


def _serve(model: str, **options: Any) -> None:
    from hotloop.serving.server import serve

    loading = _take_loading(options)
    serve(lambda: hotloop.load(model, **loading), Serving.of(options))


def _tune(**arguments: Any) -> None:
    from hotloop.tuning import tune

    if report := tune(**arguments):
        print(report)


def _doctor(**arguments: Any) -> None:
    from hotloop.doctor import report

    print(report(**arguments))


def _demo(**arguments: Any) -> None:
    from hotloop.demo import demo

    print(demo(**arguments))


RUN: dict[str, Callable[..., None]] = {
    "train": _train,
    "prepare": _prepare,
    "generate": _generate,
    "eval": _evaluate,
    "serve": _serve,
    "tune": _tune,
    "doctor": _doctor,
    "demo": _demo,
}
