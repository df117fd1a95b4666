"""Drops what a workflow's code logs while it is being replayed, whichever logger it uses."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_thread = threading.local()


@contextmanager
def silence(wanted: bool) -> Iterator[None]:
    _watch_records()
    _thread.is_quiet = wanted
    try:
        yield
    finally:
        _thread.is_quiet = False


def _is_heard(record: logging.LogRecord) -> bool:
    return not getattr(_thread, "is_quiet", False)


@cache
def _watch_records() -> None:
    """There is no filter for all loggers. But each makes its record through the factory before it asks its own."""
    make = logging.getLogRecordFactory()

    def make_and_filter(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if not _is_heard(record):
            logging.getLogger(record.name).addFilter(_is_heard)
        return record

    logging.setLogRecordFactory(make_and_filter)
