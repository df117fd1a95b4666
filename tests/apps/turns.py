import os
import sys
from pathlib import Path

from effects import effect, note

from perdure import Agent, App, MCPServer, TurnConfig

VERSION = os.environ["APP_VERSION"]

configured = Agent("configured")


@configured.tool
async def work() -> str:
    await effect("work")
    return "worked"


@configured.before_turn
def configure(turn):
    note("before_turn")
    return TurnConfig(instructions=VERSION, stop_when=lambda steps: len(steps) == 2)


shop = MCPServer(command=[sys.executable, str(Path(__file__).with_name("mcp_server.py"))], env=dict(os.environ))
app = App(agents=[Agent("shopper", tools=[shop]) if VERSION == "mcp" else configured])
