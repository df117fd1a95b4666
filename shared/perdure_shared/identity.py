"""Who is asking."""

from dataclasses import dataclass
from datetime import datetime

from perdure_shared.errors import Refusal


@dataclass(frozen=True)
class Caller:
    sender: str
    principal: str
    sent_at: datetime
    derived_id: str = ""  # for an id that the command left out

    @property
    def is_service(self) -> bool:
        return self.sender.startswith("_")

    def check_new_id(self, id: str, field: str) -> None:
        if id.startswith("_") and not self.is_service:
            raise Refusal("invalid", f"{field}: ids that begin with _ are the services' own")
