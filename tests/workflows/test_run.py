"""The run aggregate: given these events, that state."""

from datetime import UTC, datetime

from perdure_shared.domain.address import Address
from perdure_shared.events import common, runs
from perdure_workflow.run import Run


def given(*events):
    run = Run.blank(Address("workflow", "w", "r"))
    for version, event in enumerate([runs.Started(digest="", owner="ana"), *events], 1):
        place = {"originator_id": "r", "originator_version": version, "timestamp": datetime.now(UTC)}
        event.model_copy(update=place).mutate(run)
    return run


def test_progress_in_another_branch_does_not_clear_a_step_that_keeps_dying():
    def life(n):
        yield common.TakenOver(message="m", delivery=n + 2, strike=True)
        yield runs.StepStarted(step=f"tick#{n}", kind="sleep")
        yield runs.StepCompleted(step=f"tick#{n}")
        yield runs.StepStarted(step="deadly", kind="do")

    lives = [runs.StepStarted(step="deadly", kind="do"), *(event for n in range(5) for event in life(n))]

    assert given(*lives).strikes == 5
    assert given(*lives, runs.StepCompleted(step="deadly")).strikes == 0
