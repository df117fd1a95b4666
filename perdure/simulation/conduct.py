"""Promises about how the services conduct themselves, which the log shows only beside the app and its senders."""

from collections.abc import Iterator, Mapping

from perdure.app import App
from perdure.audit.facts import Facts
from perdure.audit.log_copy import Moment
from perdure.simulation.observations import Observations
from perdure_agent.conversation.conversation import Conversation
from perdure_shared.domain import usage
from perdure_shared.domain.identity import NOTIFY, OPERATE, Access
from perdure_shared.errors import Failure, ScopesUnavailable, WaitTimeout
from perdure_shared.events import actions, common, conversations
from perdure_shared.events.event import Event
from perdure_workflow.run import Run


class Conduct:
    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self._largest_call = 0
        self._unreserved = 0  # tokens that model calls used beyond their `max_tokens`, which a script is free to do

    async def of(self, moment: Moment, app: App) -> list[str]:
        problems = list(self._acts_after_its_receipt(moment))
        for event in moment.events:
            if isinstance(event, actions.ActionEnded) and _has_code(event.error, "unavailable"):
                problems.append("an action was given up because the scopes function failed")
            if isinstance(moment.aggregate, Conversation):
                self._count(moment.aggregate, event)
                problems += _in_conversation(moment.aggregate, event, app)
                if await _locks_out(moment.aggregate, event, app):
                    problems.append("a notice or report came first, and keeps the conversation's user out")
            elif isinstance(event, common.Answered) and _has_code(event.error, WaitTimeout.code):
                problems.append("an error that was answered will be taken for the step's own timeout")
        return problems

    def overall(self, facts: Mapping[str, Facts]) -> Iterator[str]:
        for (sender, request_id), answers in self._observations.answers.items():
            final = [it.receipt for it in answers if not _may_be_tried_again(it.receipt)]
            if any(receipt != final[0] for receipt in final):
                yield f"request {request_id} of {sender} got different receipts: {final}"
        for name in dict.fromkeys(self._observations.stray_generators):
            yield f"a workflow began the async generator {name}, whose clean-up could run no step"
        for run in (it.aggregate for it in facts.values() if isinstance(it.aggregate, Run)):
            spent = usage.total(run.spend).total_tokens
            budget = self._budget_of(run.address.name)
            if budget is not None and spent > budget + self._largest_call + self._unreserved:
                yield f"{run.address} spent {spent:,} tokens, which passes its budget of {budget:,} by more than a call"

    def _acts_after_its_receipt(self, moment: Moment) -> Iterator[str]:
        commit = moment.commit
        if commit.cause.request_id is None or isinstance(moment.events[0], common.Unchanged):
            return
        for answer in self._observations.answers.get((commit.by.sender, commit.cause.request_id), ()):
            if answer.log_end < moment.stored.sequence and not _may_be_tried_again(answer.receipt):
                yield f"its {commit.cause.verb} acted after its sender had the receipt {answer.receipt}"

    def _count(self, conversation: Conversation, event: Event) -> None:
        if isinstance(event, conversations.ModelCall) and (used := getattr(event, "usage", None)) is not None:
            allowed = conversation.agenda.settings.max_tokens if conversation.agenda.settings else 0
            self._largest_call = max(self._largest_call, used.total_tokens)
            self._unreserved += max(used.total_tokens - allowed, 0)

    def _budget_of(self, workflow: str) -> int | None:
        """The largest that any deploy gave it."""
        versions = [app.workflows[workflow] for app in self._observations.apps.values() if workflow in app.workflows]
        tokens = [it.budgets[0].tokens if it.budgets else None for it in versions]
        return None if None in tokens else max(filter(None, tokens), default=None)


def _may_be_tried_again(receipt: Mapping[str, Mapping[str, str]]) -> bool:
    return not receipt["ok"] and receipt["error"]["code"] == "unavailable"


def _has_code(error: Failure | None, code: str) -> bool:
    """As Perdure's own, and not as that of an exception."""
    return error is not None and error.code == code and error.type is None


def _in_conversation(conversation: Conversation, event: Event, app: App) -> Iterator[str]:
    if isinstance(event, conversations.Submitted) and app.scopes is not None:
        limit = None if event.lineage is None else event.lineage.scopes
        if conversation.owner not in (None, event.principal) and limit is not None and OPERATE not in limit:
            yield "a turn that was narrowed reached another's conversation"
    elif isinstance(event, conversations.Errored):
        has_not_begun = event.submission_id in conversation.agenda.pending
        if has_not_begun and _has_code(event.error, "unavailable"):
            yield "a turn was given up because the scopes function failed"


async def _locks_out(conversation: Conversation, event: Event, app: App) -> bool:
    is_turned_away = isinstance(event, common.Unchanged) and (event.verb, event.code) == ("submit", "forbidden")
    if not is_turned_away or conversation.owner is None or conversation.submissions:
        return False
    if any(entry.source != "notice" for entry in conversation.history):
        return False
    try:
        held = await Access(app.scopes).scopes_of(conversation.owner)
    except ScopesUnavailable:
        return False
    return held is not None and not held.isdisjoint({NOTIFY, OPERATE})
