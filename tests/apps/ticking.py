from effects import note

from perdure import App, Schedule, Step, workflow


@workflow
async def job(step: Step) -> None:
    await step.do("note", note, "tick", step.metadata["tick"])


app = App(workflows=[job], schedules=[Schedule("job", "1s", workflow=job, missed="all", overlap="allow")])
