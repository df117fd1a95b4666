"""A child, a prompt or a sub-agent tells whoever waits for it what it needs of people."""

from collections.abc import Callable

from perdure_shared.domain.people import Waits
from perdure_shared.domain.shapes import ReplyTo
from perdure_shared.engine.plan import Plan
from perdure_shared.events import actions, common, conversations
from perdure_shared.events.event import Event

_CHANGE_THEM = (
    common.ApprovalRequested,
    common.ApprovalWithdrawn,
    actions.ActionInDoubt,
    conversations.QuestionAsked,
    conversations.QuestionWithdrawn,
)


def parent_of(reply_to: ReplyTo | None) -> ReplyTo | None:
    """A schedule waits too, but shows nothing of what it has started."""
    return None if reply_to is None or reply_to.kind == "schedule" else reply_to


def news_for(parent: ReplyTo, waits: Waits, told: Waits, version: int, submission_id: str | None = None) -> list[Event]:
    if (waits := waits.bounded()) == told:
        return []
    return [common.WaitsTold(reply_to=parent, number=version, waits=waits, submission_id=submission_id)]


def add_news(plan: Plan, news: Callable[[], list[Event]]) -> None:
    """Only once all else is planned, and only of what is committed, which alone has its times."""
    if plan.events and not plan.rests:
        return
    if any(isinstance(event, _CHANGE_THEM) for event in plan.events):
        plan.rests = False
    else:
        plan.events += news()
