"""A handle on one run."""

from collections.abc import AsyncIterator, Generator
from typing import Any, Generic, Self, TypeVar

from perdure_shared import limits
from perdure_shared.client.wire import Wire
from perdure_shared.errors import RunFailed, WaitTimeout
from perdure_shared.values.codec import Codec
from perdure_shared.values.durations import Duration
from perdure_shared.values.json import Json, Packed
from perdure_shared.wire.replies import ENDED, RunStatus
from perdure_shared.wire.targets import WorkflowLike, signal_body

R = TypeVar("R")


class RunHandle(Generic[R]):
    """One run of a workflow, from `client.start` or `client.get_run`. Use it to follow or control the run."""

    def __init__(
        self,
        wire: Wire,
        workflow: str,
        id: str,
        output: Codec[R],
        *,
        duplicate: bool | None = None,
        definition: WorkflowLike[R] | None = None,
    ) -> None:
        self._definition = definition
        self.workflow = workflow
        self.id = id
        self.duplicate = duplicate  # None unless the handle came from `start`
        self._wire = wire
        self._output = output

    def __repr__(self) -> str:
        return f"<run {self.id!r} of {self.workflow}>"

    def __await__(self) -> Generator[Any, None, Self]:
        """Making a handle needs no I/O, so `await` is optional."""
        yield from ()
        return self

    async def status(self, *, steps: int = limits.PAGE_ITEMS) -> RunStatus:
        """Fetch the run's status, with its latest `steps` steps."""
        body = {"id": self.id, "steps": steps}
        return RunStatus.model_validate(await self._wire.query("workflow", self.workflow, "status", body))

    async def watch(self, *, steps: int = limits.PAGE_ITEMS) -> AsyncIterator[RunStatus]:
        """Yield the run's status now, and whenever it has changed, through any outage. The last is that of its end.

        Changes that come close together may show as one.
        """
        status = await self.status(steps=steps)
        shown = None
        while True:
            if (news := status.model_copy(update={"version": 0})) != shown:
                shown = news
                yield status
            if status.status in ENDED:
                return
            body = {"id": self.id, "steps": steps, "after": status.version}
            status = RunStatus.model_validate(await self._wire.follow("workflow", self.workflow, "status", body))

    async def result(self, *, timeout: Duration | None = None) -> R:
        """Wait for the run to end, through any outage, and return its result.

        Raises `RunFailed` if the run errors or is cancelled. After `timeout` it raises `WaitTimeout`, and the run goes
        on.
        """
        try:
            answer = await self._wire.within(timeout, self._ended)
        except TimeoutError:
            raise WaitTimeout(f"{self!r} has not ended yet, and goes on") from None
        status = RunStatus.model_validate(answer)
        if status.error is not None:
            raise RunFailed(f"run {self.id!r} of {self.workflow} is {status.status}", status.error)
        return self._output.unpack(Packed(status.output, answer.get("exact")), "result")

    async def _ended(self) -> dict[str, Json]:
        body = {"id": self.id, "steps": 0}
        answer = None
        if self.duplicate is None:
            answer = await self._wire.query("workflow", self.workflow, "status", body)
        while answer is None or answer["status"] not in ENDED:
            answer = await self._wire.follow("workflow", self.workflow, "status", body)
        return answer

    async def signal(
        self, name: str, payload: object = None, *, idempotency_key: str | None = None, start: object = None
    ) -> None:
        """Send the run a signal, for `step.wait_for_signal`. One that arrives early is kept.

        Sending it again with the same `idempotency_key` changes nothing. `start` is an input, or `{}` for a workflow
        that takes none. With it the run is started if there is none, and again if it ends before it has read this.
        """
        workflow = self._definition or self.workflow
        await self._send(
            "signal", **signal_body(workflow, self.id, name, payload, start, idempotency_key=idempotency_key)
        )

    async def pause(self, reason: str | None = None) -> None:
        """Pause the run until `resume`. A running step finishes, and no other begins."""
        await self._send("pause", reason=reason)

    async def resume(self, reason: str | None = None) -> None:
        """Let a paused run go on, or make a stalled one try again at once."""
        await self._send("resume", reason=reason)

    async def cancel(self, reason: str | None = None, *, final: bool = False) -> None:
        """Cancel the run. This interrupts the running step, cancels prompts and children, and runs compensations.

        An unread signal that came with `start=` then starts it again, unless this is `final`.
        """
        await self._send("cancel", reason=reason, final=final or None)

    async def restart(
        self, reason: str | None = None, *, from_step: str | None = None, keep_signals: bool = False
    ) -> None:
        """Run the workflow again, from the top or keeping the results that were there when `from_step` began.

        No compensations run. Unread signals are dropped, unless they came with `start=` or `keep_signals` is true.
        """
        await self._send("restart", reason=reason, from_step=from_step, keep_signals=keep_signals or None)

    async def _send(self, verb: str, **fields: Json) -> None:
        await self._wire.command("workflow", self.workflow, verb, {"id": self.id, **fields})
