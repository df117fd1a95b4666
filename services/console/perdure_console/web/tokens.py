"""Sign-in tokens. The file holds a hash and a name on each line, and is read again whenever it changes."""

import hashlib
import secrets
from pathlib import Path

from perdure_shared import limits
from perdure_shared.errors import Refusal

_PER_PERSON = 20


def is_name(name: str) -> bool:
    return 0 < len(name) <= limits.ID_LENGTH and name.isprintable() and name == name.strip() and name[0] != "_"


def hash_of(token: str) -> str:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _names_in(text: str) -> dict[str, str]:
    """By hash. A line that is not a hash and a name is passed over."""
    pairs = (line.strip().split(None, 1) for line in text.splitlines())
    return {it[0].lower(): it[1] for it in pairs if len(it) == 2 and is_name(it[1])}


class Tokens:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: object = None
        self._names: dict[str, str] = {}

    def owner(self, token: str) -> str | None:
        return self.owner_by_hash(hash_of(token))

    def owner_by_hash(self, hash: str | None) -> str | None:
        return self._read().get(hash or "")

    def issue(self, name: str) -> str:
        """Past twenty, the person's oldest stops working."""
        if not is_name(name):
            raise Refusal("invalid", f"{name!r:.80} cannot be a person's name")
        token = f"perdure_{secrets.token_urlsafe(32)}"
        names = dict(self._read())
        for hash in [hash for hash, it in names.items() if it == name][: 1 - _PER_PERSON]:
            del names[hash]
        self._write(names | {hash_of(token): name})
        return token

    def revoke(self, name: str) -> int:
        before = self._read()
        if name not in before.values():
            problem = f"it has no token of {name!r:.80}" if self.path.exists() else "there is no such file"
            advice = "run this in the deployment's folder, or set PERDURE_CONSOLE_TOKENS"
            raise Refusal("not_found", f"nothing was revoked in {self.path.absolute()}: {problem}; {advice}")
        kept = {hash: it for hash, it in before.items() if it != name}
        self._write(kept)
        return len(before) - len(kept)

    def _read(self) -> dict[str, str]:
        try:
            status = self.path.stat()
            if (stamp := (status.st_mtime_ns, status.st_size, status.st_ino)) != self._stamp:
                self._names = _names_in(self.path.read_text("utf-8-sig", errors="replace"))
                self._stamp = stamp
        except OSError:
            self._names, self._stamp = {}, None
        return self._names

    def _write(self, names: dict[str, str]) -> None:
        """In place, since a container may have this very file mounted."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("r+" if self.path.exists() else "w", encoding="utf-8") as file:
                file.write("".join(f"{hash} {name}\n" for hash, name in names.items()))
                file.truncate()
        except OSError as error:
            raise Refusal("invalid", f"cannot write {self.path}: {error.strerror}") from None
        self._stamp = None
