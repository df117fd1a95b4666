"""The Perdure that is running, as a wheel. With it a project builds anywhere, however Perdure was installed here."""

import hashlib
import io
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from perdure.hosting.package_data import DEPLOY_FILES, package_data

_PACKAGES = ("perdure", "perdure_shared", "perdure_agent", "perdure_workflow", "perdure_notifier", "perdure_console")
_DATA = (*DEPLOY_FILES, "examples", "compose.yaml", "Dockerfile", "requirements.lock")
# Within a folder. A checkout may have secrets beside its examples.
_SOURCES = (
    *("*.py", "py.typed", "*.md", "*.html", "*.css", "*.js"),
    *("package.json", "compose.extra.yaml", "requirements.txt", "pytest.ini", "claim.pdf"),
)
_WHEEL = "Wheel-Version: 1.0\nGenerator: perdure\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_wheel() -> tuple[str, bytes]:
    """Its name and its bytes."""
    installed = distribution("perdure")
    info = f"perdure-{installed.version}.dist-info"
    roots = {name: Path(str(files(name))) for name in _PACKAGES} | {f"perdure/{it}": package_data(it) for it in _DATA}
    contents = {name: path.read_bytes() for root, folder in roots.items() for name, path in _files_in(folder, root)}
    contents |= {f"{info}/{it}": (installed.read_text(it) or "").encode() for it in ("METADATA", "entry_points.txt")}
    contents[f"{info}/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_checksum(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    archive = io.BytesIO()
    with ZipFile(archive, "w") as wheel:
        for name, data in contents.items():
            entry = ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, ZIP_DEFLATED)
    return f"perdure-{installed.version}-py3-none-any.whl", archive.getvalue()


def _files_in(path: Path, name: str) -> Iterator[tuple[str, Path]]:
    if path.is_file():
        yield name, path
        return
    for inner in sorted(path.iterdir()):
        if inner.is_dir():
            is_ours = inner.name.isidentifier() and inner.name != "node_modules"
        else:
            is_ours = any(map(inner.match, _SOURCES))
        if is_ours:
            yield from _files_in(inner, f"{name}/{inner.name}")


def _checksum(data: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
