"""Where things live on the bus."""

from dataclasses import dataclass

from perdure_shared.domain.address import escape


@dataclass(frozen=True)
class Subjects:
    namespace: str

    def command(self, sender_token: str, kind: str, name: str, verb: str) -> str:
        return f"{self.namespace}.cmd.{sender_token}.{kind}.{name}.{verb}"

    def query(self, sender_token: str, kind: str, name: str, verb: str) -> str:
        return f"{self.namespace}.query.{sender_token}.{kind}.{name}.{verb}"

    def reply(self, sender_token: str, request_id: str) -> str:
        return f"{self.namespace}.reply.{sender_token}.{escape(request_id)}"

    def is_inbox(self, subject: str, sender_token: str) -> bool:
        """A publisher picks its own reply subject, and NATS does not check it. It could name the log.

        `_R_` stands for an inbox in another account, and only the server can make one.
        """
        return subject.startswith(("_INBOX.", "_R_.", f"{self.namespace}.reply.{sender_token}."))

    def log(self, key: str) -> str:
        return f"{self.namespace}.log.{key}"

    def work(self, kind: str, name: str) -> str:
        return f"{self.namespace}.work.{kind}.{name}"

    def changed(self, kind: str, name: str) -> str:
        return f"{self.namespace}.changed.{kind}.{name}"

    def timer(self, shelf: int | str) -> str:
        return f"{self.namespace}.timer.{shelf}"

    def chunks(self, key: str) -> str:
        return f"{self.namespace}.chunks.{key}"

    def chunked(self) -> str:
        return f"{self.namespace}.chunked"

    def roll_call(self) -> str:
        return f"{self.namespace}.roll_call"

    def aside(self, key: str) -> str:
        return f"{self.namespace}.aside.{key}"

    def stream(self, name: str) -> str:
        return f"{self.namespace.upper()}_{name}"

    def outbox(self, subject: str) -> str:
        """The stream that keeps the notices to this subject for its readers."""
        return self.stream(f"OUT_{subject.replace('.', '_')}")
