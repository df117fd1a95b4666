"""How often Python looks for garbage, and what it need not look at."""

import atexit
import gc

# At Python's 700 allocations, work in flight is walked again and again. The other two bound how much garbage piles up.
_COLLECT_AFTER = 20_000, 3, 3


def collect_seldom() -> None:
    """Before the imports. Walking what they make, as they run and again at the exit, is a third of a short command."""
    gc.set_threshold(*_COLLECT_AFTER)
    atexit.register(gc.freeze)
