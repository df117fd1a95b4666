"""For testing an app without a real model."""

from perdure_agent.scripted import ScriptedModel, tool_call

__all__ = ["ScriptedModel", "tool_call"]
