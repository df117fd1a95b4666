"""What a front end shows of one reply, and the events that make it show something else. No I/O.

The log says what is right. A stream's chunks are only a draft of the step that it does not have yet, so whatever was
lost or repeated on the way, the reply ends as it is recorded.
"""

from collections.abc import Iterator, Sequence
from itertools import count

from perdure.web.parts import UIPart, part_of
from perdure.web.requests import Part
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import Chunk
from perdure_shared.wire.turns import Call, FollowedTurn, Words, add_words

Event = dict[str, Json]


class Screen:
    def __init__(self, had: Sequence[Part] = ()) -> None:
        """`had` is what the front end has of this reply from an earlier request."""
        self._step = 0
        self._parts: list[UIPart] = []  # of that step
        self._earlier_calls: dict[str, UIPart] = {}
        for part in had:
            if part.type == "step-start":
                self._next_step()
            elif part.toolCallId is not None:
                self._parts.append(part.model_dump(include={"type", "toolCallId", "state", "approval", "toolMetadata"}))
            elif part.state == "streaming":
                self._parts.append({"type": "cut off"})  # it can be neither added to nor ended, only replaced
            elif part.type in ("text", "reasoning"):
                self._parts.append({"type": part.type, "text": part.text})
        self.from_step = 1  # the first that may still change
        self._drafts: dict[int, list[Words | Call]] = {}
        self._writing: str | None = None  # the id of the last part, while words can be added to it
        self._ids = map(str, count())

    def show(self, turn: FollowedTurn) -> Iterator[Event]:
        for chunk in turn.chunks:
            self._draft(chunk)
        for step in turn.steps:
            yield from self._show_step(step.number, step.parts)
            if step.number == self._step:
                yield from self._stop_writing()
        upcoming = self.from_step + len(turn.steps)
        self._drafts = {step: it for step, it in self._drafts.items() if step >= upcoming and turn.ended_at is None}
        if self._drafts.get(upcoming) or self._step == upcoming:
            yield from self._show_step(upcoming, self._drafts.get(upcoming, []))
        still_open = (it.number for it in turn.steps if any(map(_is_open, it.parts)))
        self.from_step = next(still_open, upcoming)

    def close(self) -> Iterator[Event]:
        yield from self._stop_writing()
        if self._step:
            yield {"type": "finish-step"}

    def _draft(self, chunk: Chunk) -> None:
        if chunk.step is None:
            return
        parts = self._drafts.setdefault(chunk.step, [])
        if chunk.type == "discard":
            parts.clear()
        elif chunk.type == "text" or chunk.type == "thinking":
            add_words(parts, chunk.type, chunk.text or "")
        elif chunk.type == "tool_call" and all(getattr(it, "call_id", None) != chunk.call_id for it in parts):
            parts.append(Call(call_id=chunk.call_id, name=chunk.name, input=chunk.input))

    def _show_step(self, number: int, parts: Sequence[Words | Call]) -> Iterator[Event]:
        wanted = list(map(part_of, parts))
        if number < self._step:
            yield from self._show_late_results(wanted)
            return
        if number > self._step:
            yield from self.close()
            yield {"type": "start-step"}
            self._next_step()
        if not self._can_become(wanted):
            self._parts, self._writing = [], None
            yield {"type": "reset-step"}
        for index, part in enumerate(wanted):
            if index == len(self._parts):
                yield from self._begin(part)
            shown = self._parts[index]
            if _still_asks(shown, parts[index]):
                continue  # the user may be responding, or have responded already, which must not be overwritten
            self._parts[index] = part
            if "toolCallId" in part and part != shown:
                yield from _events_of(part)
            elif added := part.get("text", "")[len(shown.get("text", "")) :]:
                yield {"type": f"{part['type']}-delta", "id": self._writing, "delta": added}

    def _show_late_results(self, wanted: Sequence[UIPart]) -> Iterator[Event]:
        """A provider's own tool may return in a later step, and the next step's chunks may overtake any result."""
        for part in wanted:
            shown = self._earlier_calls.get(part.get("toolCallId", ""))
            if shown is not None and part["state"].startswith("output-") and part["state"] != shown["state"]:
                self._earlier_calls[part["toolCallId"]] = part
                yield from _outcome_of(part)

    def _next_step(self) -> None:
        self._earlier_calls |= {it["toolCallId"]: it for it in self._parts if "toolCallId" in it}
        self._step += 1
        self._parts = []

    def _can_become(self, wanted: Sequence[UIPart]) -> bool:
        """By adding to it."""
        for shown, part in zip(self._parts, wanted, strict=False):
            if (shown["type"], shown.get("toolCallId")) != (part["type"], part.get("toolCallId")):
                return False
            may_grow = self._writing is not None and shown is self._parts[-1]
            if not (part["text"].startswith(shown["text"]) if may_grow else part.get("text") == shown.get("text")):
                return False
        return len(self._parts) <= len(wanted)

    def _begin(self, part: UIPart) -> Iterator[Event]:
        yield from self._stop_writing()
        self._parts.append({"type": part["type"]})
        if "text" in part:
            self._writing = next(self._ids)
            yield {"type": f"{part['type']}-start", "id": self._writing}

    def _stop_writing(self) -> Iterator[Event]:
        if self._writing is not None:
            yield {"type": f"{self._parts[-1]['type']}-end", "id": self._writing}
            self._writing = None


def _is_open(part: Words | Call) -> bool:
    return isinstance(part, Call) and not part.has_ended


def _still_asks(shown: UIPart, part: Words | Call) -> bool:
    return isinstance(part, Call) and Part.model_validate(shown).asks in part.asks


def _events_of(call: UIPart) -> Iterator[Event]:
    about = {name: call[name] for name in ("toolCallId", "input", "providerExecuted", "toolMetadata")}
    yield {"type": "tool-input-available", "toolName": call["type"].removeprefix("tool-"), **about}
    yield from _outcome_of(call)


def _outcome_of(call: UIPart) -> Iterator[Event]:
    id = {"toolCallId": call["toolCallId"]}
    ended = {**id, "providerExecuted": True, "toolMetadata": {}}
    if "approval" in call:
        yield {"type": "tool-approval-request", "approvalId": call["approval"]["id"], **id}
    if call["state"] == "output-denied":
        yield {"type": "tool-approval-response", "approvalId": call["approval"]["id"], "approved": False}
        yield {"type": "tool-output-denied", **id}
    elif call["state"] == "output-error":
        yield {"type": "tool-output-error", "errorText": call["errorText"], **ended}
    elif call["state"] == "output-available":
        yield {"type": "tool-output-available", "output": call["output"], **ended}
