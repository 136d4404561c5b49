"""Showing the `hotloop` logger's notes to people who have not set up logging: at the command line, and in notebooks."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

log = logging.getLogger("hotloop")


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


@contextmanager
def notes_shown(own_handler: bool = True) -> Iterator[None]:
    """On standard error, or without `own_handler` wherever the present handlers write."""
    level, handler = log.level, logging.StreamHandler()
    log.setLevel(logging.INFO)
    if own_handler:
        log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def notes_shown_in_notebook() -> AbstractContextManager[None]:
    """Unless the user has given the logger a level."""
    return notes_shown(not log.hasHandlers()) if in_notebook() and not log.level else nullcontext()
