"""What release 0.1 allowed by its own rules is a note, and no fault. The events are in the form that it wrote."""

import pytest

from perdure.audit.rules import Rules
from perdure_shared.values.json import digest

RUN, CONVERSATION = "workflow.payout.r", "agent.clerk.c"
APPROVAL = f"{RUN}.{digest('_ref', 100)}"
SCOPE = "perdure:approve"

RESTART = [
    {"type": "step_started", "step": "review", "kind": "approval"},
    {
        "type": "approval_requested",
        "approval": APPROVAL,
        "ref": "_ref",
        "input": 100,
        "scope": SCOPE,
        "requester": "bob",
    },
    {"type": "approved", "approval": APPROVAL, "by": "max", "scope": SCOPE},
    {"type": "step_started", "step": "pay", "kind": "do"},
    {"type": "restarted", "generation": 2, "from_step": "pay"},
]
NARROWED = [
    {"type": "submitted", "submission_id": "one", "principal": "ana"},
    {"type": "submitted", "submission_id": "two", "principal": "ops", "lineage": {"scopes": []}},
]
GIVEN_UP = [
    {"type": "action_requested", "ref": "_ref", "input": {}},
    {"type": "action_ended", "ref": "_ref", "error": {"code": "unavailable"}},
]
REFUSED = [{"type": "refused", "verb": "report", "error": {"code": "forbidden"}}]


def notes_on(key, events):
    rules = Rules()
    for event in events:
        who = event.get("by", "bob")
        commit = {"by": {"sender": who, "principal": who}, "events": [event]}
        for check in rules.checks[key.partition(".")[0]].get(event["type"], ()):
            check(key, commit, event)
    return list(rules.notes)


@pytest.mark.parametrize(
    ("key", "events", "says"),
    [
        (RUN, RESTART, "used an approval again"),
        (CONVERSATION, NARROWED, "prompts from a narrowed turn"),
        (CONVERSATION, GIVEN_UP, "the scopes function failed"),
        (CONVERSATION, REFUSED, "reports that release 0.1 refused"),
    ],
)
def test_a_broken_promise_in_an_old_log_is_noted(key, events, says):
    (note,) = notes_on(key, events)

    assert says in note
    assert notes_on(key, events[:-1]) == []
