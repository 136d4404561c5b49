"""Options that the command line and Python share, declared once. Imports nothing heavy, to keep --help quick."""

import difflib
import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

from hotloop.errors import UserError


def option(group: str, kind: type, text: str, default: Any = None, **rules: Any) -> Any:
    """`rules`: `choices`, or the bounds `least`, `most`, `above` and `below`."""
    return field(default=default, metadata={"group": group, "kind": kind, "help": text, **rules})


def count(group: str, text: str) -> Any:
    return option(group, int, text, least=1, below=2**31)


@dataclass(frozen=True, kw_only=True)
class Checked:
    """A set of options, each checked against its rules. None leaves a choice to hotloop."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if (value is not None or each.default is not None) and (wanted := _unmet(value, each.metadata)):
                raise UserError(f"{flag(each.name)} must be {wanted}, not {value!r}.")

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        known = [each.name for each in fields(cls)]
        for name in keywords:
            if name not in known:
                similar = difflib.get_close_matches(name, known, n=1)
                hint = f"Did you mean '{similar[0]}'?" if similar else f"The options are {', '.join(known)}."
                raise UserError(f"There is no option '{name}'. {hint}")
        choices = {each.name for each in fields(cls) if "choices" in each.metadata}  # in any case, as flags are
        return cls(**{name: x.lower() if name in choices and isinstance(x, str) else x for name, x in keywords.items()})


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Checked):
    device: str | None = option("device", str, "cpu, cuda or cuda:N; default: the GPU if there is one")
    precision: str | None = option(
        "device",
        str,
        "default: bf16 on a GPU that has it, fp16 on an older one, fp32 on a CPU",
        choices=("fp32", "bf16", "fp16", "fp8"),
    )
    backend: str = option(
        "device",
        str,
        "default: auto, which is the kernels where they can run",
        "auto",
        choices=("auto", "kernels", "torch"),
    )
    graph: bool = option(
        "device", bool, "run each step as one CUDA graph; without, each kernel is checked; default: on", True
    )


def flag(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")


def _unmet(value: Any, rules: Any) -> str | None:
    """What `value` should have been, if it breaks a rule."""
    kind = rules["kind"]
    if "choices" in rules:
        return None if value in rules["choices"] else "one of " + ", ".join(map(str, rules["choices"]))
    if kind is bool:
        return None if isinstance(value, bool) else "True or False"
    if kind not in (int, float):
        return None
    if isinstance(value, bool) or not isinstance(value, int | kind) or not -math.inf < value < math.inf:
        return "a whole number" if kind is int else "a finite number"
    if value < rules.get("least", value):
        return f"at least {rules['least']}"
    if value > rules.get("most", value):
        return f"at most {rules['most']}"
    if value <= rules.get("above", -math.inf):
        return f"above {rules['above']}"
    return f"below {rules['below']}" if value >= rules.get("below", math.inf) else None
