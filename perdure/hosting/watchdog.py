"""Finds code that blocks the event loop, from a thread of its own. Each step is taken only if the last did not help:

1. It says so, with the stack: in the log, on the probes' port, and to `doctor`.
2. Once the code is past its allowance, a signal raises an exception in it. That fails its attempt, or its run.
3. It hands the process's work back, with the blame for that one, and exits.

Its unit of time is `Settings.watchdog_seconds`.
"""

import asyncio
import contextvars
import faulthandler
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from perdure.hosting.blocked import Blocked, Voice
from perdure.hosting.stacks import stacks_of
from perdure_shared import limits
from perdure_shared.aio import allowance
from perdure_shared.aio.allowance import Allowance, Interrupted
from perdure_shared.aio.threads import Executor, threads
from perdure_shared.errors import Spinning
from perdure_shared.jetstream.host import Host
from perdure_shared.telemetry.monitor import Trouble, log_fields

logger = logging.getLogger("perdure")

_TICK_SECONDS = 0.5
_SIGNAL = signal.SIGVTALRM

# In units.
_SAY_AFTER = 0.5
_SAY_AGAIN_AFTER = 6
_EXIT_AFTER_INTERRUPTING = 0.5
_EXIT_AFTER = 6  # for code that has no allowance, and so might be Perdure's own, which is not safe to interrupt
_EXIT_WITHOUT_PYTHON_AFTER = 12  # for a C function that keeps even this thread from running
_HUNG_FOR = 3
_EXIT_AFTER_STOPPING = 2  # Python waits for other libraries' threads, and for tasks that will not be cancelled

_BUSY = 0.25  # of a core


@dataclass
class _Stretch:
    """One piece of code keeps the event loop."""

    beat: float
    allowance: Allowance | None
    seconds: float = 0
    interrupted_after: float | None = None


class Watchdog:
    def __init__(self, host: Host, answer_probes: Callable[[Trouble], None] | None) -> None:
        self._host = host
        self._answer_probes = answer_probes
        self._voice = Voice(host)
        self._unit = host.world.settings.watchdog_seconds
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._beat_at = time.monotonic()
        self._stopped = threading.Event()
        self._condemned: tuple[Allowance, str] | None = None
        self._seen_by_a_signal: contextvars.Context | None = None
        self._threads_hung_since: float | None = None
        self._threads_looked_at = self._beat_at
        self._blocked_seconds = 0.0
        self._stretch: _Stretch | None = None
        self._said: tuple[Blocked, float] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Soon afterwards the process is made to end, if it has not."""
        self._loop.set_default_executor(Executor())
        earlier = signal.signal(_SIGNAL, self._on_signal)
        thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._beat()
        if "pydevd" not in sys.modules:  # that debugger stops every thread
            self._put_off_the_last_resort()
            thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            if thread.is_alive():
                thread.join()
                faulthandler.dump_traceback_later(_EXIT_AFTER_STOPPING * self._unit, exit=True, file=2)
            self._next_beat.cancel()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(_SIGNAL, signal.SIG_IGN if earlier == signal.SIG_DFL else earlier)

    # In the event loop's thread

    def _beat(self) -> None:
        self._beat_at = time.monotonic()
        self._seen_by_a_signal = None
        self._next_beat = self._loop.call_later(_TICK_SECONDS, self._beat)
        # A regular expression lets no other thread run, but it does heed signals.
        signal.setitimer(signal.ITIMER_VIRTUAL, 4 * _TICK_SECONDS, 0.02)
        self._look_at_threads()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if is_blocked := self._is_blocked:  # first, since a signal that asks and one that condemns may come as one
            self._seen_by_a_signal = contextvars.copy_context()
        condemned, self._condemned = self._condemned, None
        if condemned is not None and condemned[0] is allowance.running_here():
            culprit, message = condemned
            culprit.overrun = culprit.overrun or Spinning(message)
            raise Interrupted(message)
        if is_blocked:
            time.sleep(0.002)  # the other threads' turn

    def _look_at_threads(self) -> None:
        now = time.monotonic()
        trouble = _trouble_with_threads(now - self._threads_looked_at)
        self._threads_looked_at = now
        if trouble is None:
            self._threads_hung_since = None
            return
        self._host.world.monitor.note(trouble)
        self._threads_hung_since = self._threads_hung_since or now
        if now - self._threads_hung_since > _HUNG_FOR * self._unit and self._host.is_serving:
            self._host.exit_for_restart(f"{trouble}. Only a restart frees them, so this process ends")
            self._host.report(trouble)

    # In its own

    @property
    def _is_blocked(self) -> bool:
        return time.monotonic() - self._beat_at > 2 * _TICK_SECONDS

    def _watch(self) -> None:
        looked_at = armed_at = time.monotonic()
        while not self._stopped.wait(_TICK_SECONDS):
            now = time.monotonic()
            if now - armed_at > self._unit:
                self._put_off_the_last_resort()
                armed_at = now
            try:
                self._look(min(now - looked_at, 4 * _TICK_SECONDS))  # a freeze of the whole process is nobody's fault
            except Exception:
                logger.exception("the watchdog failed, and goes on")
            looked_at = now

    def _put_off_the_last_resort(self) -> None:
        faulthandler.dump_traceback_later(_EXIT_WITHOUT_PYTHON_AFTER * self._unit, exit=True, file=2)

    def _look(self, elapsed: float) -> None:
        if self._stretch is not None and self._stretch.beat != self._beat_at:
            self._note_that_it_runs_again()
        if not (self._is_blocked and self._host.has_started):
            return
        (stack,) = stacks_of(self._loop_thread)
        if any(it.module in ("bdb", "pdb") for it in stack):
            return
        of_a_task = allowance.context_on(self._loop)
        context = self._context_of_a_callback() if of_a_task is None else of_a_task
        running = allowance.running_in(context)
        if self._stretch is None or self._stretch.allowance is not running:
            self._stretch = _Stretch(self._beat_at, running)
        stretch = self._stretch
        stretch.seconds += elapsed
        self._blocked_seconds += elapsed
        log_fields.set({} if context is None else context.get(log_fields, {}))
        blocked = Blocked.at(stack, stretch.seconds)
        self._say(blocked)
        if self._is_hopeless(stretch):
            self._voice.hand_back_and_exit(blocked, of_a_task)  # a callback's may be of whoever opened its socket
        if running is not None and self._has_overrun(running, stretch):
            stretch.interrupted_after = stretch.interrupted_after or stretch.seconds
            self._condemned = running, blocked.message
            signal.pthread_kill(self._loop_thread, _SIGNAL)

    def _context_of_a_callback(self) -> contextvars.Context | None:
        """Only the loop's own thread can see it, so a signal asks. The answer is there at the next look."""
        context = self._seen_by_a_signal
        self._seen_by_a_signal = None
        signal.pthread_kill(self._loop_thread, _SIGNAL)
        return context

    def _has_overrun(self, running: Allowance, stretch: _Stretch) -> bool:
        return stretch.seconds >= running.stretch * self._unit and time.monotonic() >= running.deadline

    def _is_hopeless(self, stretch: _Stretch) -> bool:
        if stretch.interrupted_after is not None:
            return stretch.seconds - stretch.interrupted_after >= _EXIT_AFTER_INTERRUPTING * self._unit
        return stretch.allowance is None and stretch.seconds >= _EXIT_AFTER * self._unit

    def _say(self, blocked: Blocked) -> None:
        if self._blocked_seconds < _SAY_AFTER * self._unit:
            return
        if self._said is None or self._blocked_seconds - self._said[1] >= _SAY_AGAIN_AFTER * self._unit:
            self._said = blocked, self._blocked_seconds
            logger.warning("%s: %s\n%s", blocked.message, blocked.remedy, blocked.stack)
            self._voice.report(blocked, for_seconds=2 * _SAY_AGAIN_AFTER * self._unit)
        if self._answer_probes is not None:
            message = f"code has blocked the event loop for {self._blocked_seconds:.0f} s, and the log has its stack"
            self._answer_probes(Trouble("blocked", message, blocked.remedy))

    def _note_that_it_runs_again(self) -> None:
        said = self._said
        self._said = None
        self._stretch = None
        self._blocked_seconds = 0
        if said is not None:
            self._voice.report(said[0])


def _trouble_with_threads(seconds_since_last_look: float) -> Trouble | None:
    hung = threads.abandoned
    burnt = threads.burnt_since_last_asked()
    if hung.total() >= (1 if threads.system_has_none else limits.THREADS // 2):
        message = f"{hung.total():,} threads have not returned, most of them in {hung.most_common(1)[0][0]}"
        return Trouble("threads", message, "give the calls in that function a timeout of their own")
    if burnt and sum(burnt.values()) > _BUSY * seconds_since_last_look:  # even one slows every other thread
        message = f"{max(burnt, key=burnt.__getitem__)} keeps the processor busy, though nothing waits for it any more"
        return Trouble("threads", message, "have that function end by its `Context.deadline`")
    return None
