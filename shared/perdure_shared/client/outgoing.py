"""One command on its way into the queue: whole, or in parts if it is large."""

from pydantic_core import from_json

from perdure_shared import limits
from perdure_shared.ports import PROBE_HEADER, Bus, Headers
from perdure_shared.values.json import check_size, dumps
from perdure_shared.wire import uploads


class Outgoing:
    def __init__(self, bus: Bus, subject: str, request_id: str, body: bytes) -> None:
        check_size(len(body), "the command", limits.COMMAND_BYTES)
        self._bus = bus
        self._subject = subject
        self._body = body
        is_large = len(body) > bus.max_bytes
        self._message = dumps({"request_id": request_id}) if is_large else body
        self._headers = {uploads.UPLOAD_HEADER: uploads.checksum_of(body)} if is_large else {}
        self._parts_subject = uploads.parts_subject(subject, self._headers)
        self._has_parts_there = False

    async def store(self, headers: Headers) -> None:
        self._has_parts_there = False
        await self._send(headers)

    async def probe(self) -> None:
        await self._send({PROBE_HEADER: "yes"})

    def is_asked_for_again(self, receipt: bytes) -> bool:
        """The parts go once the command is dealt with. If its receipt was lost, a probe needs them to find it."""
        if self._parts_subject is None or from_json(receipt).get("error", {}).get("code") != uploads.UPLOAD_GONE:
            return False
        self._has_parts_there = False
        return True

    async def _send(self, headers: Headers) -> None:
        if self._parts_subject is not None and not self._has_parts_there:
            await uploads.send_parts(self._bus, self._parts_subject, self._body)
            self._has_parts_there = True
        await self._bus.store(self._subject, self._message, {**headers, **self._headers})
