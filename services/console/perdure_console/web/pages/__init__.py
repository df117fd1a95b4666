"""The pages. They work without script, which keeps them current."""

from perdure_console.web.pages import asks, conversation, events, inbox, lists, operations, run, run_forms, schedules

ROUTERS = [it.router for it in (inbox, asks, lists, events, run, run_forms, conversation, schedules, operations)]
