"""Checks senders' schemas, and answers against them, in helper processes: see schema_helper.py.

Every question goes first to a helper that gives each only a moment. The few that need longer then get a helper of their
own, one at a time. So a costly schema delays only other costly ones.
"""

import asyncio
import hashlib
import json
import sys
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from perdure_agent.models import schema_helper
from perdure_agent.models.schema_helper import TOO_COSTLY, Finding
from perdure_agent.models.tool_schemas import Schema
from perdure_shared import limits
from perdure_shared.aio.bare_loop import BareLoop
from perdure_shared.aio.recent import Recent
from perdure_shared.aio.tasks import Tasks
from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.telemetry.monitor import Monitor, Trouble
from perdure_shared.values.json import Json, check_size, dumps

_QUICK_SECONDS = 0.05
_SCHEMAS_KNOWN = 1_024
_COSTLY_IN_LINE = 8
_BOUNDS = f"{limits.SCHEMA_SECONDS} s or {limits.SCHEMA_MEMORY // limits.MIB} MiB"


class Schemas:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._quick = _Helper(_QUICK_SECONDS)
        self._one_at_a_time = asyncio.Lock()
        self._costly = 0
        self._quick_findings: Recent[bytes, Finding] = Recent(_SCHEMAS_KNOWN)
        self._final_findings: Recent[bytes, Finding] = Recent(_SCHEMAS_KNOWN)

    async def check(self, schema: Schema) -> None:
        data = dumps(schema)
        check_size(len(data), "output_schema", limits.SCHEMA_BYTES)
        name = hashlib.sha256(data).digest()
        if (finding := self._quick_findings.get(name)) is None:
            finding = self._quick_findings[name] = await self._ask(self._quick, data, b"")
        if finding.is_too_costly and (finding := self._final_findings.get(name)) is None:
            if self._costly >= _COSTLY_IN_LINE:  # its command comes again, and meanwhile holds no slot
                raise Unavailable("too many costly schemas wait to be checked")
            finding = self._final_findings[name] = await self._ask_at_length(data, b"")
        if finding.is_too_costly:
            raise Refusal("too_large", f"output_schema is nested too deep, or takes more than {_BOUNDS} to check")
        if finding.problem is not None:
            raise Refusal("invalid", f"output_schema{finding.problem}")

    async def problems(self, answer: Json, schema: Schema) -> str | None:
        """What is wrong with the answer. It waits for as long as no helper can be started."""
        question = dumps(schema), dumps(answer)
        while True:
            with suppress(Unavailable):
                finding = await self._ask(self._quick, *question)
                if finding.is_too_costly:
                    finding = await self._ask_at_length(*question)
                if finding.is_too_costly:
                    return "the schema is too costly to check against this answer"
                return finding.problem
            await asyncio.sleep(1)

    async def close(self) -> None:
        await self._quick.close()

    async def _ask(self, helper: "_Helper", schema: bytes, answer: bytes) -> Finding:
        if isinstance(asyncio.get_running_loop(), BareLoop):  # simulated time cannot wait for a process
            return schema_helper.examine(schema, answer)
        try:
            return await helper.ask(b"%b\n%b\n" % (schema, answer))
        except Unavailable as error:
            remedy = "let the agent service start two more processes, with the memory for them"
            self._monitor.note(Trouble("schemas", error.message, remedy))
            raise

    async def _ask_at_length(self, schema: bytes, answer: bytes) -> Finding:
        helper = _Helper(limits.SCHEMA_SECONDS)
        self._costly += 1
        try:
            async with self._one_at_a_time:
                return await self._ask(helper, schema, answer)
        finally:
            self._costly -= 1
            await helper.close()


class _Question(NamedTuple):
    lines: bytes
    reply: asyncio.Future[Finding]


class _Helper:
    """One process, which is started when it is needed. It replies in order, so a question need not wait to be sent."""

    def __init__(self, seconds: float) -> None:
        self._argv = [sys.executable, "-P", schema_helper.__file__, str(seconds), str(limits.SCHEMA_MEMORY)]
        self._open: deque[_Question] = deque()
        self._input: asyncio.StreamWriter | None = None
        self._tasks = Tasks()
        self._keeper: asyncio.Task[None] | None = None

    async def ask(self, lines: bytes) -> Finding:
        question = _Question(lines, asyncio.get_running_loop().create_future())
        self._open.append(question)
        if self._keeper is None or self._keeper.done():
            self._keeper = self._tasks.spawn(self._keep())
        elif self._input is not None and not self._input.is_closing():
            self._input.write(lines)
        return await question.reply

    async def close(self) -> None:
        await self._tasks.stop()

    async def _keep(self) -> None:
        try:
            while self._open:
                await self._run_to_its_end()
        except OSError as error:
            while self._open:
                if not (reply := self._open.popleft().reply).done():
                    reply.set_exception(Unavailable(f"cannot start the process that checks schemas: {error}"))

    async def _run_to_its_end(self) -> None:
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that Ctrl-C leaves it to finish. It ends when its input closes.
        process = await asyncio.create_subprocess_exec(*self._argv, stdin=pipe, stdout=pipe, start_new_session=True)
        assert process.stdin is not None and process.stdout is not None
        try:
            if not await process.stdout.readline():
                raise OSError("it ended at once")
            self._input = process.stdin
            self._input.writelines([question.lines for question in self._open])
            while line := await process.stdout.readline():
                self._reply(Finding(*json.loads(line)))
            if self._open:
                self._reply(TOO_COSTLY)
        finally:
            self._input = None
            process.stdin.close()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    def _reply(self, finding: Finding) -> None:
        if not (reply := self._open.popleft().reply).done():
            reply.set_result(finding)
