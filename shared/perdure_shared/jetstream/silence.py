"""Notices that a server has been cut off from the rest of its cluster.

Such a server still answers its clients' pings, so their connections look healthy. But nothing that they ask gets
through. If only one of its links is cut, that goes for just the streams whose leaders are on the far side. So silence
is timed for each thing that is asked, and not for the connection as a whole.
"""

SECONDS = 10  # a cluster elects a new leader within nine, so until then another server would be no better
ANYTHING = ""  # in place of a subject: an answer to any request ends this silence


class Silence:
    def __init__(self) -> None:
        self._unanswered: dict[str, tuple[float, float]] = {}  # by topic: since when, and until when

    def note_answer(self, subject: str) -> None:
        if self._unanswered:
            self._unanswered.pop(_topic_of(subject), None)
            self._unanswered.pop(ANYTHING, None)

    def has_lasted(self, subject: str, asked_at: float, now: float) -> bool:
        """Notes a request that got no answer. True if its like have got none for so long that it is time to move."""
        self._unanswered = {topic: it for topic, it in self._unanswered.items() if asked_at - it[1] < SECONDS}
        topic = _topic_of(subject)
        # One long wait proves little: others may have been answered meanwhile.
        since, _ = self._unanswered.get(topic, (max(asked_at, now - SECONDS / 2), now))
        self._unanswered[topic] = since, now
        return now - since >= SECONDS

    def forget(self) -> None:
        self._unanswered.clear()


def _topic_of(subject: str) -> str:
    """A request to JetStream's API names its stream or consumer. Of any other, the first two tokens say enough."""
    if ".STREAM." in subject or ".CONSUMER." in subject:
        return subject
    return ".".join(subject.split(".")[:2])
