"""What a caller may see and decide, as conditions on the index. The services hold to the same rules."""

import sqlite3

from perdure_console.tables.rows import row_of
from perdure_console.tables.selection import Selection
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import OPERATE, READ, Caller
from perdure_shared.values.json import Json, dumps

Condition = tuple[Json, ...]  # SQL, and then its values

_HAS_ITS_SCOPE = "scope IN (SELECT value FROM json_each(?))"
_IS_OPEN = "status = 'pending' AND decided_by IS NULL"
_HAS_NOT_APPROVED = "? NOT IN (SELECT value FROM json_each(approved_by))"


def visible(table: str, caller: Caller) -> Selection:
    """One's own, or with `perdure:read` everyone's."""
    selection = Selection(table).equal(tenant=caller.tenant)
    return selection if caller.has(READ) else selection.equal(owner=caller.principal)


def visible_asks(caller: Caller, source: str = "asks", *values: Json) -> Selection:
    """Also the approvals that are for people with a scope that one has."""
    selection = Selection(source, *values).equal(tenant=caller.tenant)
    me = caller.principal
    if caller.has(READ):
        return selection
    is_for_me = f"CASE WHEN confirm THEN requester = ? ELSE {_HAS_ITS_SCOPE} END"
    return selection.where(f"owner = ? OR {is_for_me}", me, me, _scopes(caller))


def may_read(db: sqlite3.Connection, address: Address, caller: Caller) -> bool:
    """Of a run, a conversation or a schedule. Not if it is gone."""
    if address.kind == "schedule":
        return visible("schedules", caller).equal(key=address.key).first(db) is not None
    if not caller.may_see(address.tenant) or (row := row_of(db, address)) is None:
        return False
    return caller.has(READ) or row["owner"] == caller.principal


def may_control(owner: str | None, caller: Caller) -> bool:
    return owner in (None, caller.principal) or caller.has(OPERATE)


def is_among_its_deciders(caller: Caller) -> Condition:
    """Of an ask, whether or not it is still open."""
    me = caller.principal
    is_anothers = "? NOT IN (requester, coalesce(via, requester))"
    if caller.scopes is None:
        may_approve = f"approvers IS NULL OR {is_anothers}"
        values = [me]
    else:
        may_approve = f"{is_anothers} AND {_HAS_ITS_SCOPE}"
        values = [me, _scopes(caller)]
    sql = (
        "CASE WHEN kind != 'approval' THEN ? OR (kind = 'question' AND owner = ? AND requester = owner)"
        f" WHEN confirm THEN requester = ? ELSE {may_approve} END"
    )
    return sql, caller.has(OPERATE), me, me, *values


def is_open_to(caller: Caller) -> Condition:
    """Of an ask that they are among the deciders of."""
    return f"{_IS_OPEN} AND {_HAS_NOT_APPROVED}", caller.principal


def meant_for(caller: Caller) -> Selection:
    """An operator may answer everyone's questions, but is not the one who is asked."""
    selection = Selection("asks").equal(tenant=caller.tenant).where(*is_among_its_deciders(caller))
    if caller.scopes is None:
        return selection
    return selection.where("kind != 'question' OR requester = ?", caller.principal)


def _scopes(caller: Caller) -> str:
    return dumps(sorted(caller.scopes or ())).decode()
