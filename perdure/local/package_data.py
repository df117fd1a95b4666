"""Files that ship with Perdure: inside the package when it is installed, and beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def package_data(name: str) -> Path:
    return _PACKAGE / name if (_PACKAGE / name).exists() else _PACKAGE.parent / name
