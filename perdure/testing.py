"""For testing an app with no server and no real model."""

from perdure.simulation.scripted import ScriptedModel, tool_call
from perdure.simulation.simulation import Simulation, crash_everywhere

__all__ = ["ScriptedModel", "Simulation", "crash_everywhere", "tool_call"]
