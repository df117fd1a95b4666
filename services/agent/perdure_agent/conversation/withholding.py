"""What to leave out of a request that the provider has rejected, so that no old message ends a conversation. No I/O.

Where the provider names files, those go. Otherwise only a trial can tell, so ever more is left out, one guess at a
time. A trial holds only if the provider then replies; if the turn ends first, all is as it was. The turn's own input is
never left out before the provider has taken it, since an answer without it would mislead.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perdure_agent.conversation.items import HistoryItem
from perdure_agent.conversation.transcript import Transcript
from perdure_agent.models.blocks import FILES, THINKING, Block, Place, files_in, is_blank, link_of
from perdure_shared import limits
from perdure_shared.events.conversations import Withheld


class _Guess(NamedTuple):
    """Each also leaves out the thinking and the citations so far."""

    blocks: list[Place] | None = None
    as_text: list[int] | None = None
    messages: list[int] | None = None
    summary: bool | None = None

    @classmethod
    def of(cls, event: Withheld) -> "_Guess":
        return cls(event.blocks, event.as_text, event.messages, event.summary)


class Suspects:
    def __init__(self, transcript: Transcript, submission_id: str) -> None:
        self._transcript = transcript
        self._id = submission_id
        self._input = transcript.inputs[submission_id]
        self._spared = {it.index for it in self._input if it.index >= transcript.accepted}
        self._entries = {index: entry for index, entry in transcript.in_view() if index not in self._spared}
        self._files = {
            (index, *place): file
            for index, entry in self._entries.items()
            for place, file in files_in(entry.content)
            if not entry.withheld and (index, *place) not in transcript.proven.blocks
        }

    def after_rejection(self, places: Sequence[Place]) -> Withheld | None:
        """`places` are in the request. None if nothing is left to try, or the input is at fault."""
        trials, shown = self._transcript.trials, self._transcript.shown()
        origins = [origin for place in places if (origin := shown.origin_of(place)) is not None]
        if any(origin[0] in self._spared for origin in origins):
            return None
        named = set(trials[-1].named or ()) if trials else set()
        files = {place for origin in origins for place in (origin[:2], origin[:3]) if place in self._files}
        if files - named and len(trials) < limits.NAMED_REJECTIONS:
            return self._event(named | files, _Guess.of(trials[-1]) if trials else _Guess())
        return self._first_untried(self._guesses(), named)

    def after_overflow(self) -> Withheld | None:
        """When no summary helps."""
        return self._first_untried(self._last_resort(), set())

    def _first_untried(self, guesses: Iterator[_Guess], named: set[Place]) -> Withheld | None:
        tried = list(map(_Guess.of, self._transcript.trials))
        if not self._has_bound_blocks():
            tried.append(_Guess())
        return next((self._event(named, guess) for guess in guesses if guess not in tried), None)

    def _event(self, named: set[Place], guess: _Guess) -> Withheld:
        return Withheld(submission_id=self._id, named=sorted(named) or None, **guess._asdict())

    def _has_bound_blocks(self) -> bool:
        blocks = (block for message in self._transcript.messages() for block in message["content"])
        return any(map(_is_bound, blocks))

    def _guesses(self) -> Iterator[_Guess]:
        accepted = self._transcript.accepted
        yield _Guess()
        yield _Guess([at for at, file in self._files.items() if at[0] >= accepted or link_of(file)] or None)
        yield _Guess(files := list(self._files) or None)
        yield _Guess(as_text=(structured := self._structured()))
        new = {index: entry for index, entry in self._entries.items() if index >= accepted}
        results: list[Place] = [(index, 0) for index, entry in new.items() if entry.source == "tool"]
        others = [index for index, entry in new.items() if entry.source != "tool"] or None
        yield _Guess(results or None, messages=self._unless_all(others))
        yield _Guess([*(files or ()), *results] or None, structured, self._unless_all(others))
        yield from self._last_resort()

    def _structured(self) -> list[int] | None:
        proven = self._transcript.proven.as_text
        return [index for index, entry in self._entries.items() if _has_calls(entry) and index not in proven] or None

    def _unless_all(self, indexes: list[int] | None) -> list[int] | None:
        """The request must still end with something for the model to answer."""
        last = max(self._entries.keys() - set(indexes or ()) | self._spared, default=None)
        return indexes if last is not None and (last in self._spared or self._entries[last].role == "user") else None

    def _last_resort(self) -> Iterator[_Guess]:
        """All before this turn. Only once two turns in a row have failed, which speaks against the input of either."""
        transcript = self._transcript
        earlier = [index for index in self._entries if index < self._input[0].index]
        if transcript.failed_turns and (earlier or transcript.summary):
            yield _Guess(messages=earlier or None, summary=transcript.summary is not None or None)


def _is_bound(block: Block) -> bool:
    return block["type"] in THINKING or is_blank(block) or (block["type"] == "text" and "citations" in block)


def _has_calls(entry: HistoryItem) -> bool:
    return any(block["type"] not in ("text", *THINKING, *FILES) for block in entry.content)
