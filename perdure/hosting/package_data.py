"""Files that ship with Perdure: inside the package when it is installed, and beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]

# By name, since in a checkout an operator's own files may lie beside them.
MOUNTED_IN_NATS = ("nats.conf", "sync.conf", "cluster.conf", "nats-start.sh", "nats-health.sh")
DEPLOY_FILES = tuple(f"deploy/{name}" for name in ("compose.cluster.yaml", *MOUNTED_IN_NATS))


def package_data(name: str) -> Path:
    return _PACKAGE / name if (_PACKAGE / name).exists() else _PACKAGE.parent / name
