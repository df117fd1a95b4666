"""Where the console shows a run, a conversation, or what a person is asked."""

from urllib.parse import quote, urlencode

from perdure_shared.domain.address import Address

COLLECTIONS = {"workflow": "runs", "agent": "conversations"}


def path_of(address: Address, rest: str = "") -> str:
    """A browser would take the ids `.` and `..` for steps along the path, however they are escaped."""
    is_dots = address.id in (".", "..")
    query = urlencode(({"id": address.id} if is_dots else {}) | address.in_tenant)
    id = "-" if is_dots else quote(address.id, safe="")
    return f"/{COLLECTIONS[address.kind]}/{address.name}/{id}{rest}{'?' if query else ''}{query}"


def path_of_ask(kind: str, id: str) -> str:
    """`kind` is `approval`, `doubt` or `question`. The id has its tenant."""
    return f"/{kind}s/{quote(id, safe='')}"
