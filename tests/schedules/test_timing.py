"""When ticks fall, and what becomes of those that are missed or overlap."""

from datetime import UTC, datetime, timedelta

import pytest

from perdure import App, PerdureError, Schedule
from perdure_notifier.schedules import timing
from perdure_notifier.schedules.ticker import Draft
from perdure_shared.domain.address import Address
from perdure_shared.events.schedules import ScheduleState, Tick


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def ticks(when, since, count, zone="UTC"):
    found, parsed = [utc(since)], timing.parse(when, zone)
    for _ in range(count):
        found.append(timing.after(parsed, found[-1]))
    return [f"{tick:%m-%d %H:%M}" for tick in found[1:]]


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("every weekday at 09:00", ["01-05 09:00", "01-06 09:00"]),
        ("Every  Monday and Fridays at 5:30pm", ["01-02 17:30", "01-05 17:30"]),
        ("every tue, sat at noon", ["01-03 12:00", "01-06 12:00"]),
        ("every weekend at 12am", ["01-03 00:00", "01-04 00:00"]),
        ("daily at 7", ["01-03 07:00", "01-04 07:00"]),
        ("every month on the 1st at 09:00", ["02-01 09:00", "03-01 09:00"]),
        ("every month on the last day", ["01-31 00:00", "02-28 00:00"]),
        ("every week", ["01-04 00:00", "01-11 00:00"]),
        ("@hourly", ["01-02 11:00", "01-02 12:00"]),
        ("@midnight", ["01-03 00:00", "01-04 00:00"]),
        ("@annually", ["01-01 00:00", "01-01 00:00"]),
        ("0 9 * * SAT-SUN", ["01-03 09:00", "01-04 09:00"]),
        ("0 9 * * FRI-MON/2", ["01-04 09:00", "01-09 09:00"]),
        ("0 9 * * 2,6-1", ["01-03 09:00", "01-04 09:00"]),
        ("every hour", ["01-02 11:00", "01-02 12:00"]),
        ("every 15 minutes", ["01-02 10:15", "01-02 10:30"]),
        (timedelta(hours=6), ["01-02 12:00", "01-02 18:00"]),
        ("*/20 9-10 * * MON-FRI", ["01-02 10:20", "01-02 10:40"]),
    ],
)
def test_spellings(when, expected):
    assert ticks(when, "2026-01-02 10:07", 2) == expected  # a Friday


def test_daylight_saving_gaps_and_repeats_fire_once():
    daily, london = "every day at 01:30", "Europe/London"

    assert ticks(daily, "2026-03-28 00:00", 3, london) == ["03-28 01:30", "03-29 01:00", "03-30 00:30"]
    assert ticks(daily, "2026-10-24 12:00", 2, london) == ["10-25 00:30", "10-26 01:30"]
    assert ticks(daily, "2026-10-25 01:10", 1, london) == ["10-26 01:30"]  # from within the repeated hour
    assert ticks("*/30 1 * * *", "2026-10-24 12:00", 3, london) == ["10-25 00:00", "10-25 00:30", "10-26 01:00"]
    assert ticks("*/30 1 * * *", "2026-03-28 12:00", 2, london) == ["03-29 01:00", "03-30 00:00"]
    assert ticks("hourly", "2026-10-24 23:30", 3, london) == ["10-25 00:00", "10-25 01:00", "10-25 02:00"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"when": "61 * * * *"}, "bad minute"),
        ({"when": "0 0 30 2 *"}, "day-of-month"),
        ({"when": "every day at 25:00"}, "bad hour"),
        ({"when": "every fortnight"}, "'every fortnight' is not a schedule"),
        ({"when": 0}, "not a schedule"),
        ({"timezone": "Europe/Lundon"}, "'Europe/Lundon' is not a time zone"),
        ({"timezone": "../../etc/passwd"}, "not a time zone"),
        ({"missed": "some"}, "latest, all, none"),
        ({"principal": "_notifier"}, "principal"),
        ({"agent": "bot"}, "give workflow="),
    ],
)
def test_a_bad_schedule_fails_at_start_up_by_name(options, says):
    with pytest.raises(PerdureError, match=f"schedule 'nightly': .*{says}"):
        Schedule("nightly", **{"when": "daily", "workflow": "flow"} | options)


def test_an_app_with_scopes_needs_a_principal():
    with pytest.raises(PerdureError, match="'nightly' needs principal="):
        App(schedules=[Schedule("nightly", "daily", workflow="flow")], scopes={})


@pytest.mark.parametrize(
    ("options", "now", "running", "started", "next_hour", "recalled"),
    [
        ({}, "01:00", 0, [1], 2, 0),
        ({}, "04:30", 0, [4], 5, 0),
        ({"missed": "none"}, "04:30", 0, [], 5, 0),
        ({"missed": "none"}, "04:00:20", 0, [4], 5, 0),
        ({"missed": "all", "overlap": "allow"}, "04:30", 0, [1, 2, 3, 4], 5, 0),
        ({"missed": "all"}, "04:30", 0, [1], 2, 0),
        ({}, "01:00", 1, [], 2, 0),
        ({"overlap": "queue"}, "01:00", 1, [], 1, 0),
        ({"overlap": "allow"}, "01:00", 1, [1], 2, 0),
        ({"overlap": "allow"}, "01:00", 100, [], 2, 0),
        ({"overlap": "replace"}, "01:00", 1, [1], 2, 1),
    ],
)
def test_missed_ticks_and_overlaps(options, now, running, started, next_hour, recalled):
    earlier = [Tick(due=utc("2026-01-01"), id="_t", at="workflow.flow._t")] * running
    definition = Schedule("s", "hourly", workflow="flow", **options).definition
    plan = ScheduleState(definition=definition, next=utc("2026-01-01 01:00"), running=earlier)

    *events, planned = Draft(Address("schedule", "s", "ticks"), plan, utc(f"2026-01-01 {now}")).finish()

    assert [event.due.hour for event in events if event.TOPIC == "ticked"] == started
    assert (planned.plan.next.hour, sum(event.TOPIC == "recalled" for event in events)) == (next_hour, recalled)


def test_the_latest_tick_is_found_without_walking_through_years_of_them():
    minutely = timing.parse("* * * * *", "Europe/London")

    assert timing.latest(minutely, utc("2001-01-01"), utc("2026-06-01 12:00:30")) == utc("2026-06-01 12:00")
