"""The `hotloop` command. Results go to standard output; progress, notes and errors to standard error."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from hotloop.errors import DeviceError, UserError
from hotloop.training.options import Options, flag


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        """Refuses what it does not know, so that the message points to the help of the command, not the program."""
        known, unknown = super().parse_known_args(*arguments, **options)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return known, unknown


def _add_options(parser: argparse.ArgumentParser, only: Sequence[str] = ()) -> None:
    options = [option for option in fields(Options) if not only or option.name in only]
    groups = {name: parser.add_argument_group(name) for name in dict.fromkeys(x.metadata["group"] for x in options)}
    for option in options:
        rules = option.metadata
        how: dict[type, dict[str, Any]] = {
            bool: {"action": argparse.BooleanOptionalAction},
            list: {"nargs": "+", "metavar": "DATA"},
            int: {"type": int, "metavar": "N"},
            float: {"type": float, "metavar": "X"},
            str: {"choices": rules.get("choices"), "type": str.lower if "choices" in rules else str},
        }
        group = groups[rules["group"]]
        group.add_argument(flag(option.name), help=rules["help"], default=argparse.SUPPRESS, **how[rules["kind"]])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hotloop", description="Train GPT-2 on GPU kernels written in Python.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train", help="train a model from scratch", usage="%(prog)s DATA... --out DIR [options]", allow_abbrev=False
    )
    train.add_argument("data", nargs="+", metavar="DATA", help="text or token files, folders or globs")
    train.add_argument("--out", required=True, metavar="DIR", help="the run folder, which transformers loads as it is")
    _add_options(train)
    doctor = commands.add_parser("doctor", help="show the device, the libraries, and which kernels will run")
    _add_options(doctor, only=("device",))
    demo = commands.add_parser("demo", help="train a small model on Python's own text, and print a sample")
    demo.add_argument("--steps", type=int, default=400, metavar="N", help="default: %(default)s")
    _add_options(demo, only=("device", "precision"))
    return parser


def _run(command: str, **arguments: Any) -> object:
    if command == "doctor":
        from hotloop.doctor import report

        return report(**arguments)
    if command == "demo":
        from hotloop.demo import demo

        return demo(**arguments)
    from hotloop.training.loop import train

    return train(**arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    log, handler = logging.getLogger("hotloop"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        print(_run(**vars(_parser().parse_args(arguments))))
    except (UserError, DeviceError) as error:
        print(f"hotloop: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
    return 0
