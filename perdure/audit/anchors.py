"""An anchor: a small signed checkpoint of a log, to keep where the log's keepers cannot reach."""

from base64 import b64decode, b64encode
from datetime import datetime
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ValidationError

from perdure.audit.exports import private
from perdure.audit.source import Source
from perdure.audit.verify import Findings, Verifier
from perdure_shared.errors import Refusal
from perdure_shared.values.json import Json, explain


class Anchor(BaseModel):
    perdure: Literal["anchor"]
    format: Literal[1]
    namespace: str
    at: str
    end: int
    commits: int
    sha256: str
    public_key: str
    signature: str = ""

    @classmethod
    def read(cls, fields: Json) -> "Anchor":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise Refusal("invalid", f"--anchor: not an anchor that this version can read: {explain(error)}") from None

    @property
    def signed(self) -> bytes:
        return f"perdure anchor 1 {self.namespace} {self.at} {self.end} {self.commits} {self.sha256}".encode()


def load_key(path: Path) -> tuple[Ed25519PrivateKey, bool]:
    """The key, and whether it had to be made."""
    try:
        if made := not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            pem = Ed25519PrivateKey.generate().private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            with open(path, "xb", opener=private) as file:
                file.write(pem)
        key = serialization.load_pem_private_key(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), None)
    except OSError as error:
        raise Refusal("invalid", f"--key: cannot use {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise Refusal("invalid", f"--key: {path} is not an Ed25519 private key in PEM, without a password")
    return key, made


async def make(source: Source, key: Ed25519PrivateKey) -> Anchor:
    cut = _whole(source).cut
    verifier = Verifier(source, cut.end)
    (await verifier.run()).require_none("no anchor was made")
    commits, sha256 = verifier.fingerprint()
    anchor = Anchor(
        perdure="anchor",
        format=1,
        namespace=cut.namespace,
        at=cut.at.isoformat(),
        end=cut.end,
        commits=commits,
        sha256=sha256,
        public_key=b64encode(key.public_key().public_bytes_raw()).decode(),
    )
    return anchor.model_copy(update={"signature": b64encode(key.sign(anchor.signed)).decode()})


async def verify(source: Source, anchor: Anchor, public_key: str | None) -> Findings:
    try:
        key = Ed25519PublicKey.from_public_bytes(b64decode(anchor.public_key if public_key is None else public_key))
    except ValueError:
        raise Refusal("invalid", "the public key must be the 44 characters of base64 that `anchor` printed") from None
    verifier = Verifier(_whole(source), anchor.end)
    findings = await verifier.run()
    try:
        key.verify(b64decode(anchor.signature), anchor.signed)
    except (InvalidSignature, ValueError):
        findings.fault("the anchor's signature is not valid: it was changed, or made with another key")
        return findings
    (commits, sha256), made = verifier.fingerprint(), f"{datetime.fromisoformat(anchor.at):%Y-%m-%d %H:%M:%S %Z}"
    if source.cut.end < anchor.end:
        findings.fault(
            f"the tail is missing: the log ends at sequence {source.cut.end}, and had reached {anchor.end} by {made}"
        )
    elif (commits, sha256) != (anchor.commits, anchor.sha256):
        findings.fault(
            f"up to sequence {anchor.end} this is not the log that was anchored at {made}: "
            f"it was rewritten, or cut and written on ({commits:,} commits, and the anchor has {anchor.commits:,})"
        )
    else:
        findings.notes.append(f"the first {commits:,} commits are those that were anchored at {made}")
    if public_key is None:
        findings.notes.append(f"the anchor is signed by {anchor.public_key}; give --public-key to insist on a key")
    return findings


def _whole(source: Source) -> Source:
    if source.cut.filter is not None:
        raise Refusal("invalid", "an anchor is of a whole log, and this export is filtered")
    return source
