"""A schedule that was made at run time acts as whoever made it, in their tenant, and not after it is deleted."""

from perdure.audit.rule import Broken, Check, Fields
from perdure_shared.domain.address import RUNTIME, tenant_in


class Schedules:
    def __init__(self) -> None:
        self._makers: dict[str, str] = {}
        self.checks: dict[str, Check] = {"defined": self._define, "deleted": self._delete, "asked": self._tick}

    def _define(self, key: str, commit: Fields, event: Fields) -> None:
        self._makers[key] = commit["by"]["principal"]

    def _delete(self, key: str, commit: Fields, event: Fields) -> None:
        self._makers.pop(key, None)

    def _tick(self, key: str, commit: Fields, event: Fields) -> None:
        if not key.startswith(f"schedule.{RUNTIME}."):
            return
        if key not in self._makers:
            raise Broken("a schedule ticks after it was deleted")
        if (event["principal"], event["to"].get("tenant")) != (self._makers[key], tenant_in(key)):
            raise Broken(f"a schedule that {self._makers[key]!r} made acts as another, or in another tenant")
