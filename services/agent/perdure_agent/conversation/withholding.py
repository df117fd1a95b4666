"""What to leave out of a request that the provider has rejected, so that no old message ends a conversation. No I/O.

Where the provider names files, those go. Otherwise only a trial can tell, so ever more is left out, one guess at a
time. A trial holds only if the provider then replies; if the turn ends first, all is as it was. The turn's own input is
never left out before the provider has taken it, since an answer without it would mislead.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from perdure_agent.conversation.items import HistoryItem
from perdure_agent.conversation.transcript import Transcript
from perdure_agent.models.blocks import FILES, THINKING, Place, files_in, link_of
from perdure_shared import limits
from perdure_shared.events.conversations import Withheld

_SINGLES = 8  # of the latest messages, that are each tried alone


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
        trials = self._transcript.trials
        shown = self._transcript.shown()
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
        return self._first_untried(self._last_resort())

    def after_refusal(self) -> Withheld | None:
        """The first time, it is taken to be of the input."""
        if not self._transcript.failed_turns:
            return None
        return self._first_untried(chain(self._of_what_is_new(singly=False), self._last_resort()))

    def after_breakdown(self) -> Withheld | None:
        """Some servers fail on a file as if they were down. One turn that fails so is taken for an outage."""
        is_suspect = self._transcript.failed_turns and self._files
        return self._first_untried([_Guess(list(self._files))] if is_suspect else [])

    def _first_untried(self, guesses: Iterable[_Guess], named: Collection[Place] = ()) -> Withheld | None:
        tried = list(map(_Guess.of, self._transcript.trials))
        return next((self._event(named, guess) for guess in guesses if guess not in tried), None)

    def _event(self, named: Collection[Place], guess: _Guess) -> Withheld:
        return Withheld(submission_id=self._id, named=sorted(named) or None, **guess._asdict())

    def _guesses(self) -> Iterator[_Guess]:
        if not self._entries and self._transcript.summary is None:
            return
        accepted = self._transcript.accepted
        proven = self._transcript.proven
        files = list(self._files)
        with_calls = [index for index, it in self._entries.items() if _has_calls(it) and index not in proven.as_text]
        yield _Guess()  # also so that an error which passes costs nothing
        yield _Guess([at for at, file in self._files.items() if at[0] >= accepted or link_of(file)] or None)
        yield _Guess(files or None)
        yield _Guess(as_text=with_calls or None)
        yield from self._of_what_is_new(singly=True)
        new = self._without(self._new())
        yield _Guess([*files, *(new.blocks or ())] or None, with_calls or None, new.messages)
        yield from self._last_resort()

    def _new(self) -> list[int]:
        return [index for index in self._entries if index >= self._transcript.accepted]

    def _of_what_is_new(self, *, singly: bool) -> Iterator[_Guess]:
        """The outcome of an action goes last: without it, the model would take the action for pending."""
        new = {index: self._entries[index] for index in self._new()}
        others = [index for index, entry in new.items() if entry.source not in ("action", "runtime")]
        separable = [index for index in others if new[index].source == "tool" or not _has_calls(new[index])]
        singles = [[index] for index in reversed(separable[-_SINGLES:])] if singly else []
        guesses = map(self._without, [*singles, others, list(new)])
        return (guess for guess in guesses if guess != _Guess())

    def _without(self, indexes: list[int]) -> _Guess:
        """A tool's result keeps its place. The request must still end with something for the model to answer."""
        results: list[Place] = [(index, 0) for index in indexes if self._entries[index].source == "tool"]
        messages = [index for index in indexes if self._entries[index].source != "tool"]
        last = max(self._entries.keys() - set(messages) | self._spared, default=None)
        ends_well = last is not None and (last in self._spared or self._entries[last].role == "user")
        return _Guess(results or None, messages=(messages or None) if ends_well else None)

    def _last_resort(self) -> Iterator[_Guess]:
        """All before this turn. Only once two turns in a row have failed, which speaks against the input of either."""
        transcript = self._transcript
        earlier = [index for index in self._entries if index < self._input[0].index]
        if transcript.failed_turns and (earlier or transcript.summary):
            yield _Guess(messages=earlier or None, summary=transcript.summary is not None or None)


def _has_calls(entry: HistoryItem) -> bool:
    return any(block["type"] not in ("text", *THINKING, *FILES) for block in entry.content)
