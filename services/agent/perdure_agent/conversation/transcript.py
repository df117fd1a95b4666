"""A conversation's history. It only grows; what the model is shown is a view of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from perdure_agent.conversation import showing
from perdure_agent.conversation.items import FORGOTTEN, HistoryItem
from perdure_agent.conversation.notice_markers import unmarked
from perdure_agent.conversation.showing import Messages, Placed
from perdure_agent.models.blocks import Block, Message, Place, parts_of
from perdure_shared.events.conversations import Withheld

_SET_BY_A_SUMMARY = ("summary", "summarized", "kept", "tokens", "measured", "thinking_from", "citations_from")


@dataclass(frozen=True)
class LeftOut:
    """What `Withheld` events come to. Messages are named by their index."""

    blocks: frozenset[Place] = frozenset()
    as_text: frozenset[int] = frozenset()
    messages: frozenset[int] = frozenset()
    summary: bool = False

    def plus(self, event: Withheld) -> "LeftOut":
        blocks = self.blocks.union(event.named or (), event.blocks or ())
        as_text = self.as_text.union(event.as_text or ())
        return LeftOut(blocks, as_text, frozenset(event.messages or ()), bool(event.summary))


@dataclass
class Transcript:
    entries: list[HistoryItem] = field(default_factory=list)
    inputs: dict[str, list[HistoryItem]] = field(default_factory=dict)  # among the entries, by unfinished submission
    summary: str | None = None
    summarized: int = 0
    forgotten: int = 0
    kept: list[HistoryItem] = field(default_factory=list)  # shown word for word, though the summary covers them
    thinking_from: int = 0
    citations_from: int = 0
    tokens: int = 0  # the size of the context when `measured` entries were in it
    measured: int = 0
    accepted: int = 0  # the provider has taken this many entries
    failed_turns: int = 0  # since then, for what their requests held
    trials: list[Withheld] = field(default_factory=list)  # since then, in this turn. Only the last is in force
    left_out: LeftOut = LeftOut()
    proven: LeftOut = LeftOut()  # of that, what is not on trial
    _unsummarized: dict[str, Any] | None = None  # its fields before a summary that no reply has followed yet
    _shown: Messages | None = None
    _shown_upto: int = 0

    def add_reply(self, entry: HistoryItem, context_tokens: int) -> None:
        if self.trials:
            self._keep_the_trial()
        self.entries.append(entry)
        self.tokens = context_tokens
        self.measured = len(self.entries)
        self.accepted = len(self.entries)
        self.failed_turns = 0
        self.keep_the_summary()

    def withdraw(self, input: list[HistoryItem], *, others_too: bool, results_too: bool) -> None:
        """With `others_too`, the fault may be in anything that came since the last reply."""
        for entry in self.entries[self.accepted :]:
            entry.hidden = entry.hidden or entry in input
            entry.withheld = entry.withheld or (others_too and (results_too or entry.source != "tool"))
        self._shown = None

    def begin_trial(self, event: Withheld) -> None:
        self.trials.append(event)
        self.left_out = self.proven.plus(event)
        self._shown = None

    def end_trials(self) -> None:
        self.trials, self.left_out, self._shown = [], self.proven, None

    def _keep_the_trial(self) -> None:
        for index, entry in list(self.in_view()):
            entry.hidden = index in self.left_out.messages
        self.summary = None if self.left_out.summary else self.summary
        self.proven = LeftOut(self.left_out.blocks, self.left_out.as_text)
        self.end_trials()
        self._sources_changed()

    def model_changed(self) -> None:
        """What one model would not take, the next may."""
        if self.left_out != LeftOut() or self.trials:
            self.proven = LeftOut()
            self.end_trials()
            self._sources_changed()

    def prefix_changed(self) -> None:
        """Claude takes a thinking block only with the prompt that produced it, so those so far are no longer sent."""
        self.thinking_from = len(self.entries)
        self._shown = None

    def _sources_changed(self) -> None:
        """A citation names a document by its number, so those so far can no longer be sent, and nor can thinking."""
        self.citations_from = len(self.entries)
        self.prefix_changed()

    def compact(self, summary: str, upto: int, kept: list[HistoryItem]) -> None:
        self._unsummarized = self._unsummarized or {name: getattr(self, name) for name in _SET_BY_A_SUMMARY}
        self.summary = summary
        self.summarized = upto
        self.kept = kept
        self.tokens, self.measured = 0, len(self.entries)
        self._sources_changed()

    def keep_the_summary(self) -> None:
        self._unsummarized = None

    def undo_the_summary(self) -> None:
        """It was made to find room for an input that did not fit even then."""
        vars(self).update(self._unsummarized or {})
        self._unsummarized, self._shown = None, None

    def forget_summarized(self, until: datetime) -> None:
        for_good = (self._unsummarized or vars(self))["summarized"]
        while self.forgotten < for_good and self.entries[self.forgotten].at <= until:
            self.entries[self.forgotten] = FORGOTTEN
            self.forgotten += 1

    def estimated_tokens(self) -> int:
        """What the last reply reported, and a cautious guess for the text that has come since."""
        characters = 0
        for index, entry in self.in_view(self.measured):
            characters += sum(_characters(block) for _, block in self.blocks_shown(index, entry))
        return self.tokens + characters // 3

    # What the model is shown

    def in_view(self, start: int | None = None) -> Iterator[tuple[int, HistoryItem]]:
        """With their indexes, and whether or not a trial leaves them out."""
        if start is None:
            yield from ((entry.index, entry) for entry in self.kept if not entry.hidden)
            start = self.summarized
        yield from ((index, entry) for index, entry in enumerate(self.entries[start:], start) if not entry.hidden)

    def blocks_shown(self, index: int, entry: HistoryItem) -> list[Placed]:
        if index in self.left_out.messages:
            return []
        thinking = index >= self.thinking_from and not self.trials
        citations = index >= self.citations_from and not self.trials
        placed = showing.shown(entry, index, self.left_out.blocks, thinking=thinking, citations=citations)
        return showing.as_text(placed) if index in self.left_out.as_text else placed

    def messages(self) -> list[Message]:
        return list(self.shown().messages)

    def shown(self) -> Messages:
        """Built on from last time, so that a turn does not cost more for all that came before it."""
        start = None if self._shown is None else self._shown_upto
        if self._shown is None:
            self._shown = Messages()
            if self.summary is not None and not self.left_out.summary:
                self._shown.add_words(f"A summary of the conversation so far:\n\n{unmarked(self.summary)}")
        for index, entry in self.in_view(start):
            if entry.role == "user":
                self._shown.add_said(self.blocks_shown(index, entry))
                continue
            self._shown.add_reply(self.blocks_shown(index, entry), entry)
            if entry.is_paused and index in self.left_out.as_text:  # as mere words, it cannot be carried on
                self._shown.add_words("(Go on.)")
        self._shown_upto = len(self.entries)
        return self._shown


def _characters(block: Block) -> int:
    parts = parts_of(block) if block["type"] == "tool_result" else [block]
    return sum(len(part["text"]) for part in parts if part["type"] == "text")
