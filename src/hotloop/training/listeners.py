"""Other people's code that hears of each step: a callback, and trackers. None of them can cost the run its work."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from hotloop.errors import UserError

Callback = Callable[[dict[str, Any]], object]


class Listeners:
    """One that returns True or raises only asks the loop to stop. What it raised comes again at the end of `with`."""

    def __init__(self, callback: Callback | None) -> None:
        if callback is not None and not callable(callback):
            raise UserError(f"callback must be a function that takes a step's metrics, not {type(callback).__name__}.")
        self.all: list[Callback] = [] if callback is None else [callback]
        self.ask_to_stop = False
        self._raised: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._raised is not None:
            raise self._raised

    def tell(self, metrics: dict[str, Any]) -> None:
        for listener in list(self.all):
            try:
                answer = listener(dict(metrics))
            except BaseException as error:
                self.all.remove(listener)
                self._raised, answer = self._raised or error, True
            # Not any true value: `lambda metrics: file.write(...)` does not mean to stop.
            self.ask_to_stop |= isinstance(answer, bool | np.bool_) and bool(answer)
