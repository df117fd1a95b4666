"""What must hold of each request to a model, whatever the provider has rejected before."""

from collections.abc import Iterator

from perdure.audit.log_copy import Moment
from perdure.audit.replay import requests_in
from perdure_agent.conversation.conversation import Conversation
from perdure_shared.events.conversations import Withheld


def faults_of_model_calls(moment: Moment) -> Iterator[str]:
    if not isinstance(conversation := moment.aggregate, Conversation):
        return
    if any(request.exact is False for request in requests_in(conversation, moment)):
        yield "the model was sent something else than the log gives"
    transcript = conversation.transcript
    for event in moment.events:
        if isinstance(event, Withheld):
            unread = {it.index for it in transcript.inputs[event.submission_id] if it.index >= transcript.accepted}
            blocks = [*(event.named or ()), *(event.blocks or ())]
            if not unread.isdisjoint([*(place[0] for place in blocks), *(event.messages or ())]):
                yield "a turn goes on without a part of its own input"
