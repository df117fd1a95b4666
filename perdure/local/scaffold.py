"""`perdure init`: a small app, its test, and the files that deploy it."""

import json
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from perdure.local.package_data import package_data
from perdure_shared.errors import Refusal


def write(folder: Path) -> list[str]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal("conflict", f"{folder} exists, and is not an empty folder")
    files = {
        path.name: path.read_text() for path in sorted(package_data("examples/starter").glob("*.*")) if path.is_file()
    }
    files |= {f"deploy/{path.name}": path.read_text() for path in sorted(package_data("deploy").glob("*.*"))}
    source = _source()
    context = json.dumps(
        f"${{PERDURE_SOURCE:-{source}}}" if source else "${PERDURE_SOURCE:?set it to a clone of Perdure}"
    )
    compose = package_data("compose.yaml").read_text().replace("context: .", f"context: {context}")
    files["compose.yaml"] = compose.replace(":-examples/refunds}", ":-.}").replace(
        "make up", "perdure secure app.py:app && docker compose up --build --wait"
    )
    files |= dict.fromkeys((".gitignore", ".dockerignore"), ".env\n.perdure\n.venv\n__pycache__\ndeploy/secrets\n")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return list(files)


def _source() -> str | None:
    """The clone or git URL that Perdure was installed from, which has the Dockerfile."""
    with suppress(PackageNotFoundError, KeyError):
        origin = json.loads(distribution("perdure").read_text("direct_url.json") or "{}")
        url = urlsplit(origin["url"])
        if url.scheme == "file" and "archive_info" not in origin:
            return url2pathname(url.path).replace("$", "$$")
        if "vcs_info" in origin and url.password is None:
            return f"{origin['url']}#{origin['vcs_info']['commit_id']}"
    return None
