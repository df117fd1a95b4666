"""`perdure chat`."""

import sys

from perdure.cli.arguments import find_kind
from perdure.terminal import brief, print_error, say
from perdure_shared.client.conversation import ConversationHandle
from perdure_shared.client.submission import SubmissionHandle
from perdure_shared.client.wire import Wire
from perdure_shared.errors import PromptError
from perdure_shared.usercode import functions


async def run_chat(wire: Wire, agent: str, id: str | None) -> None:
    await find_kind(wire, agent, "agent")
    conversation = ConversationHandle(wire, agent, wire.entropy.new_id()[:12] if id is None else id)
    say(f"Conversation {conversation.id} with {agent}. Ctrl-D leaves; a turn goes on without you.", "dim")
    while True:
        if sys.stdin.isatty():
            say("> ", "bold", end="")
        # Unbuffered: a thread blocked in buffered stdin would hold its lock when Ctrl-C ends the interpreter.
        if not (line := await functions.call(sys.stdin.buffer.raw.readline)):  # type: ignore[union-attr]
            return
        if text := line.decode(errors="replace").strip("\ufeff \t\r\n"):
            await _print_turn(await conversation.run_turn(text, "submit", output=str))


async def _print_turn(submission: SubmissionHandle[str]) -> None:
    shown = ""  # of the current reply
    noted: set[str] = set()
    async for chunk in submission.stream():
        if chunk.type == "text":
            shown += chunk.text or ""
            say(chunk.text or "", end="")
        elif chunk.type == "tool_call":
            if shown:
                say()
            say(f"[{chunk.name} {brief(chunk.input)}]", "dim")
            shown = ""
        elif chunk.type == "discard" and shown:
            say("\n[that reply was cut off]", "dim")
            shown = ""
        elif chunk.status == "waiting":
            status = await submission.status()
            notes = [*status.waiting_for, *(f"perdure approve {approval.id}" for approval in status.approvals)]
            notes += [f"{it.text} perdure answer {it.id}" for it in status.questions]
            for note in [note for note in notes if note not in noted]:
                noted.add(note)
                say(f"[{note}]", "dim")
    try:
        answer = (await submission.result()).output
        say("" if shown else answer)
    except PromptError as error:
        if not sys.stdin.isatty():
            raise
        print_error(error, as_json=False)
