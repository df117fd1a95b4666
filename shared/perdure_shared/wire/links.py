"""Where the console shows a run or a conversation."""

from urllib.parse import quote

from perdure_shared.domain.address import Address

COLLECTIONS = {"workflow": "runs", "agent": "conversations"}


def path_of(address: Address, rest: str = "") -> str:
    """A browser would take the ids `.` and `..` for steps along the path, however they are escaped."""
    id, query = ("-", f"?id={address.id}") if address.id in (".", "..") else (quote(address.id, safe=""), "")
    return f"/{COLLECTIONS[address.kind]}/{address.name}/{id}{rest}{query}"
