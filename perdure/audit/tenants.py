"""Nothing crosses between tenants: what a run, a conversation or a key refers to is in its own tenant."""

from perdure.audit.rule import Broken, Check, Fields
from perdure_shared.domain.address import tenant_in


def _refers_within(field: str) -> Check:
    def check(key: str, commit: Fields, event: Fields) -> None:
        other = event.get(field)
        if other is not None and other["kind"] != "schedule":  # whose tenant is in its definition, and not in its name
            _expect_own(key, other.get("tenant"), f"{other['kind']} {other['name']!r}")

    return check


def _uses_its_own_ledger(key: str, commit: Fields, event: Fields) -> None:
    _expect_own(key, event.get("tenant"), "a key")


def _expect_own(key: str, tenant: str | None, what: str) -> None:
    if tenant != tenant_in(key):
        raise Broken(f"it crosses from the tenant {tenant_in(key)!r} to {what} of the tenant {tenant!r}")


_OF_BOTH = {
    "asked": _refers_within("to"),
    "action_requested": _uses_its_own_ledger,
    "action_changed": _uses_its_own_ledger,
}
CHECKS: dict[str, dict[str, Check]] = {
    "workflow": {**_OF_BOTH, "started": _refers_within("reply_to"), "signal_sent": _refers_within("to")},
    "agent": {**_OF_BOTH, "submitted": _refers_within("reply_to")},
    "ledger": {"attempted": _refers_within("owner")},
}
