"""The refunds example with a scripted model."""

from perdure.demo.stage import example
from perdure.hosting.loading import load_app
from perdure.simulation.scripted import ScriptedModel, tool_call

app = load_app(f"{example('refunds') / 'app.py'}:app")
app.agents["support"].model = ScriptedModel(
    [
        tool_call("lookup_order", order_id="A-2"),
        tool_call("issue_refund", order_id="A-2", amount="250.00"),
        "I have refunded 250.00 for order A-2.",
    ]
)
