"""Ctrl-C and SIGTERM as a request to stop between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interrupts_deferred() -> Iterator[threading.Event]:
    """SIGTERM and the first Ctrl-C only set the event. Outside the main thread, which gets all signals, nothing does.

    SIGTERM may well come twice: from a scheduler, and again from torchrun.
    """
    asked = threading.Event()

    def ask(number: int, _: object) -> None:
        asked.set()
        if number == signal.SIGINT:
            signal.signal(number, before[number])

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    # A handler that was not set from Python could not be put back.
    before: dict[int, Any] = {x: signal.signal(x, ask) for x in numbers if signal.getsignal(x) is not None}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
