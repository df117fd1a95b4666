"""What JSON alone would lose of a value, and how it is put back.

A value is stored as the JSON that pydantic writes, and most values come back from that unchanged. Some do not: a
`Declined` with the fields of a `Paid`, a time in a zone, an amount that a validator would multiply again. Such a value
gets a *note*, which is plain JSON too and mirrors the value's shape:

    {"class": "Declined", "fields": {"cents": [500, null]}}    a model or dataclass, and the fields to set as they were
    {"class": "Decimal"}                                       any other class that pydantic knows
    {"class": "datetime", "wall": "2026-03-28T09:00:00", "zone": "Europe/Berlin", "fold": 0}
    {"type": "tuple", "items": {"0": note}}                    also set, frozenset and deque; a list has only items
    {"items": {"key": note}, "keys": {"1": [1, null]}}         a dict, with the keys that are not text
    {"type": "mapping", "class": "Counter"}                    likewise, for a subclass
    {"type": "base64"}   {"type": "float", "text": "inf"}      what JSON cannot hold at all
    {}                                                         take the JSON as it is, and do not validate it again

At its top a note may also have `value`, the JSON that it mirrors if that is not the stored one, and `rivals`, the
classes of a union that accept the same JSON. Those tell a class that a deploy has removed from one it has renamed.

`describe` writes a note by looking at the value. `rebuild` reads it beside the receiver's annotation, and a class's
name only chooses among the classes which that annotation allows. Nothing is ever imported.
"""
