"""The `hotloop` command. Results go to standard output; progress, notes and errors to standard error."""

import argparse
import atexit
import difflib
import gc
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from hotloop import __version__
from hotloop.commands import RUN
from hotloop.data.options import Preparing
from hotloop.errors import DeviceError, UserError
from hotloop.inference.options import Evaluation, Loading, Sampling
from hotloop.notes import notes_shown
from hotloop.options import Checked, flag
from hotloop.serving.options import Serving
from hotloop.training.options import Options, Tuning

_DATA = "files, folders or globs: text, JSON Lines, JSON, CSV, TSV, Parquet, or tokens"
_DECIDE_THE_PROBLEMS = (
    *("size", "layers", "heads", "width", "context", "vocabulary", "gelu", "bias", "dropout", "tokenizer", "add_token"),
    *("batch_tokens", "micro_batch_tokens", "optimizer", "device", "precision", "recompute", "offload"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}{'.' * (not message.endswith('?'))} See `{self.prog} --help`.")

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        """Refuses what it does not know, so that the message points to the help of the command, not the program."""
        known, unknown = super().parse_known_args(*arguments, **options)
        for action in self._actions:
            if unknown and not action.option_strings and action.nargs in ("*", "+"):  # argparse takes only one stretch
                rest = argparse.ArgumentParser(add_help=False)
                rest.add_argument("words", nargs="*")
                later, unknown = rest.parse_known_args(unknown)
                setattr(known, action.dest, [*getattr(known, action.dest, []), *later.words])
        if unknown and unknown[0].startswith("--"):
            name = unknown[0].partition("=")[0]
            names = [each[2:] for action in self._actions for each in action.option_strings]
            similar = difflib.get_close_matches(name[2:], names, n=1)
            self.error(f"There is no option {name}" + (f". Did you mean --{similar[0]}?" if similar else ""))
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return known, unknown


def _add_options(
    parser: argparse.ArgumentParser, *sets: type[Checked], only: Sequence[str] = (), without: Sequence[str] = ()
) -> None:
    options = [x for each in sets for x in fields(each) if x.name not in without and (not only or x.name in only)]
    groups = {name: parser.add_argument_group(name) for name in dict.fromkeys(x.metadata["group"] for x in options)}
    for option in options:
        rules = option.metadata
        how: dict[type, dict[str, Any]] = {
            bool: {"action": argparse.BooleanOptionalAction},
            list: {"action": "append", "metavar": rules["repeated"]}
            if "repeated" in rules
            else {"nargs": "+", "metavar": "DATA"},
            int: {"type": int, "metavar": "N"},
            float: {"type": float, "metavar": "X"},
            str: {"choices": rules.get("choices"), "type": str.lower if "choices" in rules else str},
        }
        shown = {key: rules[key] for key in ("help", "metavar") if key in rules} | how[rules["kind"]]
        name = flag(option.name)
        groups[rules["group"]].add_argument(name, dest=option.name, default=argparse.SUPPRESS, **shown)


def _with_model(commands: Any, name: str, text: str, usage: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=text, usage=f"%(prog)s MODEL {usage}[options]", allow_abbrev=False
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a Hugging Face folder or name, or a file of nanoGPT or llm.c"
    )
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hotloop", description="Train GPT-2 on GPU kernels written in Python.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train or fine-tune a model",
        usage="%(prog)s DATA... --out DIR [options]\n       %(prog)s --config FILE [options]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    train.add_argument("data", nargs="*", metavar="DATA", help=_DATA)
    train.add_argument("--out", metavar="DIR", help="the run folder, which transformers loads as it is")
    train.add_argument("--config", metavar="FILE", help="TOML with any of data, out and the options; flags override it")
    _add_options(train, Options)

    prepare = commands.add_parser(
        "prepare", help="tokenise data ahead of time", usage="%(prog)s DATA... --out DIR [options]", allow_abbrev=False
    )
    prepare.add_argument("data", nargs="+", metavar="DATA", help=_DATA)
    prepare.add_argument("--out", required=True, metavar="DIR", help="a new folder, to give to `train` as DATA")
    _add_options(prepare, Preparing)

    generate = _with_model(commands, "generate", "continue or answer prompts", "[PROMPT...] ")
    generate.add_argument("prompts", nargs="*", metavar="PROMPT", help="default: a prompt a line from standard input")
    generate.add_argument(
        "--file", metavar="FILE", help="read a prompt a line from here, or with - from standard input"
    )
    generate.add_argument("--json", action="store_true", help="print a JSON object a prompt")
    _add_options(generate, Sampling, Loading)

    evaluate = _with_model(commands, "eval", "measure perplexity, LAMBADA or HellaSwag", "DATA... ")
    evaluate.add_argument("data", nargs="+", metavar="DATA", help=_DATA)
    evaluate.add_argument("--json", action="store_true", help="print a JSON object")
    _add_options(evaluate, Evaluation, Loading, without=("slots",))

    serve = _with_model(commands, "serve", "answer OpenAI's completion API over HTTP", "")
    _add_options(serve, Serving, Loading)

    tune = commands.add_parser(
        "tune",
        help="time the kernels for a model and batch, ahead of training",
        usage="%(prog)s [MODEL] [options]",
        description="Options are those of `train`. Without --data, defaults are those for ample text.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    tune.add_argument("from_", nargs="?", metavar="MODEL", help="as for `train --from`; default: a new model")
    tune.add_argument("--config", metavar="FILE", help="a TOML file of `train`'s, such as a run's train.toml")
    tune.add_argument("--data", nargs="+", metavar="DATA", help="take the defaults that `train` would for this data")
    _add_options(tune, Tuning, only=_DECIDE_THE_PROBLEMS)

    doctor = commands.add_parser("doctor", help="show the device, the libraries, and which kernels will run")
    _add_options(doctor, Options, only=("device",))
    demo = commands.add_parser("demo", help="train a small model on Python's own text, and print a sample")
    demo.add_argument("--steps", type=int, default=400, metavar="N", help="default: %(default)s")
    _add_options(demo, Options, only=("device", "precision"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours. Python would walk all of PyTorch's objects to start, and again to end
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        given = vars(_parser().parse_args(arguments))
        with notes_shown():
            RUN[given.pop("command")](**given)
    except (UserError, DeviceError) as error:
        print(f"hotloop: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0
