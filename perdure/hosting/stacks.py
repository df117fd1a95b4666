"""Where other threads are, copied so that it can be read while they go on."""

import gc
import sys
import traceback
from types import FrameType
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    number: int
    function: str
    module: str
    package: str


def stacks_of(thread: int | None = None) -> list[list[Line]]:
    """Of that thread, or of each. The innermost line is first.

    On Python 3.11 a collection may begin while a frame is being read, and let its thread return from it. That can
    crash or deadlock the process, so there is none meanwhile.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = [frame for id, frame in sys._current_frames().items() if thread in (None, id)]
        return [[_line(*it) for it in traceback.walk_stack(frame)] for frame in frames]
    finally:
        if was_collecting:
            gc.enable()


def _line(frame: FrameType, number: int) -> Line:
    code, names = frame.f_code, frame.f_globals
    return Line(code.co_filename, number, code.co_name, names.get("__name__") or "", names.get("__package__") or "")
