"""`perdure init`: a small app, its test, and the files that deploy it."""

import re
from pathlib import Path

from perdure.hosting.package_data import DEPLOY_FILES, package_data
from perdure.local.own_wheel import own_wheel
from perdure_shared.errors import Refusal

_STARTER = ("README.md", "app.py", "test_app.py")
_IGNORED = ".env\n.perdure\n.venv\n__pycache__\ndeploy/secrets\n"


def write(folder: Path) -> list[str]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal("conflict", f"{folder} exists, and is not an empty folder")
    files = {name: package_data(f"examples/starter/{name}").read_bytes() for name in _STARTER}
    files |= {name: package_data(name).read_bytes() for name in DEPLOY_FILES}
    files |= {f"deploy/image/{name}": data for name, data in _image().items()}
    files["compose.yaml"] = _compose().encode()
    files |= dict.fromkeys((".gitignore", ".dockerignore"), _IGNORED.encode())
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        if name.startswith("deploy/"):  # containers run as another user, whatever the umask is here
            path.chmod(0o644)
    return list(files)


def _image() -> dict[str, bytes]:
    """What the image is built from, with a wheel in the place of Perdure's source."""
    name, wheel = own_wheel()
    dockerfile = re.sub(r"(?m)(^COPY [^-].*\n)+", "COPY . .\n", package_data("Dockerfile").read_text("utf-8"))
    dockerfile = dockerfile.replace('".[', '"$(ls perdure-*.whl)[')
    lock = package_data("requirements.lock").read_bytes()
    return {"Dockerfile": dockerfile.encode(), "requirements.lock": lock, name: wheel}


def _compose() -> str:
    compose = package_data("compose.yaml").read_text("utf-8")
    compose = compose.replace("context: .", "context: ${PERDURE_SOURCE:-deploy/image}")
    compose = compose.replace(":-examples/refunds}", ":-.}")
    return compose.replace("make up", "perdure secure app.py:app && docker compose up --build --wait")
