"""What a rule of the audit is: a check of one event, as plain JSON, given its aggregate's key and its commit."""

from collections.abc import Callable

from perdure_shared.values.json import Json

Fields = dict[str, Json]
Check = Callable[[str, Fields, Fields], None]


class Broken(Exception):
    """A rule does not hold."""


class TookEffectTwice(Broken):
    """The log is sound, and tells of something that must not happen."""
