"""What each command to a conversation comes to. No I/O."""

from functools import partial

from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.items import blocks_of
from perdure_agent.conversation.message_checks import check_messages
from perdure_agent.conversation.turn import Submission
from perdure_shared import limits
from perdure_shared.domain.identity import NOTIFY, OPERATE, Caller
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import Failure, Refusal
from perdure_shared.events import common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.store.aggregate import Verdict
from perdure_shared.values.json import digest
from perdure_shared.wire import commands, notices


def submit(conversation: Conversation, command: commands.Submit, caller: Caller) -> Verdict:
    given = command.messages or [ChatMessage(role="user", content=command.prompt or "")]
    fingerprint = digest([message.model_dump() for message in given], command.output_schema, command.metadata)
    key = command.idempotency_key
    id = command.submission_id or (caller.derived_id if key is None else digest(conversation.id, key))
    earlier_id = conversation.by_key.get(key or "") or id
    if (known := conversation.submissions.get(earlier_id)) is not None:
        _check_repeat(conversation, known, command, fingerprint)
        return Verdict([], {"submission_id": known.id, "duplicate": True})
    caller.check_new_id(command.submission_id or "", "submission_id")
    _check_messages(conversation, given, "messages" if command.messages else "prompt", caller)
    if given[-1].role != "user":
        raise Refusal("invalid", "messages: the last must be the user's")
    if len(conversation.agenda.pending) >= limits.PENDING_SUBMISSIONS:
        raise Refusal(
            "too_large", f"{conversation.address} already has {limits.PENDING_SUBMISSIONS:,} pending submissions"
        )
    is_anothers = conversation.owner not in (None, caller.principal)
    submitted = events.Submitted(
        submission_id=id,
        messages=given,
        digest=fingerprint,
        principal=caller.principal,
        source=command.reply_to.kind if command.reply_to else "client",
        idempotency_key=key,
        output_schema=command.output_schema,
        metadata=command.metadata,
        reply_to=command.reply_to,
        lineage=command.lineage_for(caller.sender, caller.principal),
        scope=OPERATE if is_anothers and caller.scopes is not None else None,
    )
    return Verdict([submitted], {"submission_id": id, "duplicate": False}, wakes=True)


def _check_repeat(conversation: Conversation, known: Submission, command: commands.Submit, fingerprint: str) -> None:
    if known.submitted is None:
        if command.reply_to is not None:  # whoever cancelled it, something may be waiting for it
            raise Refusal("conflict", "the submission was cancelled before it arrived")
    elif known.submitted.digest != fingerprint or command.submission_id not in (None, known.id):
        field = "idempotency_key" if command.idempotency_key in conversation.by_key else "submission_id"
        raise Refusal("conflict", f"{field}: submission {known.id!r} exists, with another payload")


def _check_messages(conversation: Conversation, given: list[ChatMessage], field: str, caller: Caller) -> None:
    _check_creation(conversation, caller)
    check_messages(given, field, conversation.words.call_ids)
    if any(message.role != "user" or blocks_of(message)[0]["type"] == "tool_result" for message in given):
        caller.require(OPERATE, "add anything but user messages")


def _check_creation(conversation: Conversation, caller: Caller) -> None:
    if conversation.owner is None:
        caller.check_new_id(conversation.id, "conversation")


def cancel(conversation: Conversation, command: commands.CancelSubmission, caller: Caller) -> Verdict:
    id, claim = command.submission_id, {}
    if (submission := conversation.submissions.get(id)) is None:  # it overtook its submit, and keeps its place
        _check_creation(conversation, caller)
        caller.check_new_id(id, "submission_id")
        submission = Submission(id, None)
        claim = {"principal": None if caller.is_service else caller.principal}
    if submission.end is not None:
        return Verdict([], {"submission_id": id, "status": submission.end.TOPIC})
    why = Failure(code="aborted", message=command.reason or f"cancelled by {caller.principal}")
    ending = conversation.agenda.end(submission, events.Aborted, why, **claim)
    holds_up_others = submission.turn is not None or submission.postponed is not None
    return Verdict(ending, {"submission_id": id, "status": "aborted"}, wakes=holds_up_others)


def cancel_if_there(conversation: Conversation, command: commands.CancelSubmission, caller: Caller) -> Verdict:
    """No submit is on its way to an agent that was removed, so this has no place to keep."""
    if command.submission_id not in conversation.submissions:
        raise Refusal("not_found", f"{conversation.address} has no submission {command.submission_id!r}")
    return cancel(conversation, command, caller)


def clear(conversation: Conversation, command: commands.Clear, caller: Caller) -> Verdict:
    may_clear = conversation.owner is not None or conversation.begun_by == caller.principal or caller.has(OPERATE)
    if not (conversation.exists and may_clear):
        return Verdict([], {"skipped": 0, "aborted": 0})
    reason = command.reason or f"the conversation was cleared by {caller.principal}"
    agenda = conversation.agenda
    pending = [agenda.submissions[id] for id in agenda.pending]
    begun = agenda.begun
    decided: list[Event] = [it.ended(events.Skipped, Failure(code="skipped", message=reason)) for it in pending]
    for submission in begun:
        decided += conversation.agenda.end(submission, events.Aborted, Failure(code="aborted", message=reason))
    receipt: commands.Receipt = {"skipped": len(conversation.agenda.pending), "aborted": len(begun)}
    return Verdict([*decided, events.Cleared(reason=command.reason)], receipt, wakes=bool(begun))


def add_messages(conversation: Conversation, command: commands.AddMessages, caller: Caller) -> Verdict:
    key = command.idempotency_key
    fingerprint = None if key is None else digest([message.model_dump() for message in command.messages])
    if conversation.is_repeat("add_messages", key, fingerprint):
        return Verdict([], {"duplicate": True})
    _check_messages(conversation, command.messages, "messages", caller)
    added = events.MessagesAdded(
        messages=command.messages, principal=caller.principal, idempotency_key=key, digest=fingerprint
    )
    return Verdict([added], {"duplicate": False})


def notice(
    conversation: Conversation, command: commands.SendNotice, caller: Caller, routing: notices.Routing
) -> Verdict:
    caller.check_new_id(command.idempotency_key or "", "idempotency_key")
    if conversation.has_notice(command):
        return Verdict([], {"duplicate": True})
    _check_creation(conversation, caller)
    routing.check(command.channel)
    # Who may notify others may be ahead of the conversation's user. Anyone else can only be writing to their own.
    noticed = notices.noticed(command, caller.principal, caller.principal, claims=not caller.has(NOTIFY))
    return Verdict([noticed], {"duplicate": False})


def mark_notified(conversation: Conversation, command: commands.MarkNotified, caller: Caller) -> Verdict:
    submission = conversation.submissions.get(command.submission_id)
    if submission is None or submission.end is None or submission.notified:
        return Verdict()
    return Verdict([events.Notified(submission_id=submission.id)])


def resolve(conversation: Conversation, command: commands.Resolve, caller: Caller) -> Verdict:
    submission = conversation.agenda.maker_of(command.ref)
    call = None if submission is None else submission.call_by_ref(command.ref)
    if call is None or call.asked is None or call.answer is not None:
        return Verdict()
    if call.result is not None:
        return count(conversation, command, caller)
    return Verdict([common.Answered(**command.outcome())], wakes=True)


def hear_waits(conversation: Conversation, command: commands.HearWaits, caller: Caller) -> Verdict:
    submission = conversation.agenda.maker_of(command.ref)
    call = None if submission is None else submission.call_by_ref(command.ref)
    if call is None or not call.is_with_a_sub_agent or call.result is not None:
        return Verdict()
    if call.heard is not None and call.heard.number >= command.number:
        return Verdict()
    return Verdict([common.WaitsHeard(ref=command.ref, number=command.number, waits=command.waits)], wakes=True)


def count(conversation: Conversation, command: commands.Count, caller: Caller) -> Verdict:
    """What a sub-agent that was recalled has spent and settled."""
    submission = conversation.agenda.maker_of(command.ref)
    if submission is None or not (command.usage or command.actions):
        return Verdict()
    return Verdict([submission.spent(command.usage or {}, command.actions)])


def look_again(conversation: Conversation, command: commands.LookAgain, caller: Caller) -> Verdict:
    return conversation.tickets.look_again(command.ref) or conversation.actions.look_again(command)


def report(conversation: Conversation, command: commands.Report, caller: Caller, hooks: frozenset[str]) -> Verdict:
    if not conversation.reports.is_news(command):
        return Verdict()
    place = command.model_dump(include={"workflow", "run_id", "generation", "number"})
    event: Event
    try:
        caller.check_access(conversation.owner, OPERATE, conversation.address)
        event = events.ReportReceived(
            **place,
            kind=command.kind,
            data=command.data,
            mode=command.mode,
            error=command.error,
            principal=caller.principal,
            hook=f"on_workflow_{command.kind}" in hooks or None,
            claims=not (caller.has(OPERATE) or caller.has(NOTIFY)) or None,
        )
    except Refusal as refusal:
        event = events.ReportDropped(**place, error=Failure(code=refusal.code, message=refusal.message))
    return Verdict([event], wakes=bool(hooks))  # it may release others that came early, and that do have hooks


def verbs(routing: notices.Routing, report_hooks: frozenset[str]) -> dict[str, Verb[Conversation]]:
    """The service adds those that need I/O or the app: `submit`, `answer`, `approve` and `settle`."""
    return {
        "cancel": Verb(commands.CancelSubmission, cancel),
        "clear": Verb(commands.Clear, clear),
        "add_messages": Verb(commands.AddMessages, add_messages),
        "notice": Verb(commands.SendNotice, partial(notice, routing=routing), scope=NOTIFY),
        "notified": Verb(commands.MarkNotified, mark_notified, internal=True),
        "resolve": Verb(commands.Resolve, resolve, internal=True),
        "waits": Verb(commands.HearWaits, hear_waits, internal=True),
        "count": Verb(commands.Count, count, internal=True),
        "look_again": Verb(commands.LookAgain, look_again, internal=True),
        "report": Verb(commands.Report, partial(report, hooks=report_hooks), internal=True, scope=None),
    }
