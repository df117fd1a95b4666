"""For testing an app with no server and no real model."""

from perdure.simulation.simulation import Simulation, crash_everywhere
from perdure_agent.models.scripted import ScriptedModel, tool_call

__all__ = ["ScriptedModel", "Simulation", "crash_everywhere", "tool_call"]
