"""One page of a list that the console serves."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Generic, TypedDict, TypeVar

from pydantic import BaseModel

from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import ALL
from perdure_shared.values.json import Json, to_json
from perdure_shared.wire.commands import RunState, SubmissionState

V = TypeVar("V", bound=BaseModel)


class Window(TypedDict, total=False):
    """Which part of a list to fetch. `since` and `until` bound when an item was created.

    `limit` is the most items in a page. Pass a page's `cursor` to get the next.
    """

    since: datetime | None
    until: datetime | None
    cursor: str | None
    limit: int


class RunFilters(Window, total=False):
    """Which runs to list: those in a `Window` that have this `status` and `metadata`."""

    status: RunState | None
    metadata: Mapping[str, Json] | None


class SubmissionFilters(Window, total=False):
    """Which submissions to list: those in a `Window` that have this `status` and `metadata`."""

    status: SubmissionState | None
    metadata: Mapping[str, Json] | None


class Page(list[V], Generic[V]):
    """Newest first. Unless `cursor` is None, passing it back gives the next page."""

    def __init__(self, items: Iterable[V], cursor: str | None) -> None:
        super().__init__(items)
        self.cursor = cursor


async def fetch_page(wire: Wire, kind: str, verb: str, view: type[V], **filters: object) -> Page[V]:
    answer = await wire.query(kind, ALL, verb, to_json(filters, "the filter"))
    return Page(map(view.model_validate, answer["items"]), answer["cursor"])
