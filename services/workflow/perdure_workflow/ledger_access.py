"""Whether NATS lets this process write to the ledger. Under the permissions of release 0.1, it does not."""

from perdure_shared.actions.ledger import Ledger

NO_LEDGER = (
    "NATS does not let the workflow service write to the ledger, which step.act and limits need: "
    "run `perdure secure APP` again, and then restart NATS and this service"
)


class LedgerAccess:
    def __init__(self, ledger: Ledger) -> None:
        self.obstacle: str | None = None
        self._ledger = ledger
        self.is_known = False

    async def find_out(self) -> None:
        """At start-up if the app declares an action or a limit, and otherwise when a step first has a limit."""
        if not self.is_known:
            self.obstacle = None if await self._ledger.may_append() else NO_LEDGER
            self.is_known = True
