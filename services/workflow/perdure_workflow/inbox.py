"""The signals that a run has accepted and not read. Each has a number, which counts on through all generations."""

from collections.abc import Container, Iterator, Mapping

from perdure_shared.events.runs import Signalled


class Inbox:
    def __init__(self, received: int = 0, unread: Mapping[int, Signalled] | None = None) -> None:
        self.received = received
        self.unread: dict[int, Signalled] = {}
        self._by_name: dict[str, dict[int, Signalled]] = {}
        for number, signal in (unread or {}).items():
            self._put(number, signal)

    def __len__(self) -> int:
        return len(self.unread)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def oldest(self, name: str | None) -> tuple[int, Signalled] | None:
        return next(iter(self._by_name.get(name or "", {}).items()), None)

    def starters(self) -> Iterator[int]:
        """Those that may yet start a generation."""
        return (number for number, signal in self.unread.items() if signal.start is not None)

    def only(self, numbers: Container[int]) -> "Inbox":
        return Inbox(self.received, {number: it for number, it in self.unread.items() if number in numbers})

    # Events

    def add(self, signal: Signalled) -> None:
        self.received += 1
        self._put(self.received, signal)

    def read(self, number: int) -> Signalled:
        signal = self.unread.pop(number)
        del self._by_name[signal.name][number]
        if not self._by_name[signal.name]:
            del self._by_name[signal.name]
        return signal

    def spend_start(self, number: int) -> None:
        """Each starts one generation at most, or one that the code never reads would start them for ever."""
        self._put(number, self.unread[number].model_copy(update={"start": None}))

    def _put(self, number: int, signal: Signalled) -> None:
        self.unread[number] = self._by_name.setdefault(signal.name, {})[number] = signal
