"""Finds the `App` that a command line names."""

import ast
import importlib.util
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from perdure.app import App
from perdure_shared.errors import Refusal

_GUARDS = (ast.Try, ast.If)


def load_app(reference: str) -> App:
    """`module:attribute` or `file.py:attribute`."""
    source, _, attribute = reference.rpartition(":")
    if not source or not attribute.isidentifier():
        raise Refusal("invalid", f"APP must be module:attribute or file.py:attribute, not {reference!r}")
    module = _import(source)
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = f"; did you mean {source}:{apps[0]}?" if apps else "; it needs one, such as app = App(agents=[...])"
        raise Refusal("invalid", f"APP: {source} has no App named {attribute!r}{hint}")
    return app


def _import(source: str) -> ModuleType:
    path = Path(source).resolve() if source.endswith(".py") else None
    if path is not None and not path.is_file():
        raise Refusal("invalid", f"APP: there is no file {source}")
    sys.path[:0] = [str(path.parent), str(Path.cwd())] if path else [str(Path.cwd())]
    try:
        if path is None:
            return importlib.import_module(source)
        # As a package, `app/` would hide `app/app.py` from its neighbours. Only an import that must run is worth that.
        skipped = (*_GUARDS, ast.FunctionDef, ast.AsyncFunctionDef) if path.stem == path.parent.name else _GUARDS
        depth = _depth_of_imports(ast.parse(path.read_bytes(), str(path)), skipped)
        return _import_in_package(path, depth) if depth else _import_file(path)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise Refusal("invalid", f"APP: cannot import {source}: {type(error).__name__}: {error}{where}") from None


def _depth_of_imports(node: ast.AST, skipped: tuple[type[ast.stmt], ...]) -> int:
    """How far up its relative imports reach. A file with only guarded ones is written to load without a package."""
    if isinstance(node, ast.ImportFrom):
        return node.level
    unguarded = (it for it in ast.iter_child_nodes(node) if isinstance(it, ast.stmt) and not isinstance(it, skipped))
    return max((_depth_of_imports(it, skipped) for it in unguarded), default=0)


def _import_in_package(path: Path, depth: int) -> ModuleType:
    """Under the name that the rest of its package knows it by, so that none of it is imported twice."""
    top = path.parents[min(depth, len(path.parents)) - 1]
    while (top.parent / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    sys.path.append(str(top.parent))  # last, so that nothing there hides a library
    parts = [it for it in path.relative_to(top).with_suffix("").parts if it != "__init__"]
    return importlib.import_module(".".join([_import_package(top), *parts]))


def _import_package(folder: Path) -> str:
    """From this very folder: by name alone, `app/app.py` would be found in place of `app/`. Gives its name."""
    name = folder.name.replace(".", "_")
    if str(folder) in getattr(sys.modules.get(name), "__path__", ()):
        return name
    other = importlib.util.find_spec(name) if name and name not in sys.modules else None
    hides_another = other is not None and other.origin is not None and not Path(other.origin).is_relative_to(folder)
    if not name or name in sys.modules or hides_another:
        name += "_app"
    if (init := folder / "__init__.py").is_file():
        _run(importlib.util.spec_from_file_location(name, init))
    else:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _import_file(path: Path) -> ModuleType:
    """Under its own name, so that its neighbours can import it, unless a module already has that name."""
    taken = sys.modules.get(path.stem)
    if taken is not None and getattr(taken, "__file__", None) == str(path):
        return taken
    return _run(importlib.util.spec_from_file_location(path.stem if taken is None else f"{path.stem}_app", path))


def _run(spec: ModuleSpec | None) -> ModuleType:
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_users(filename: str) -> bool:
    ours = any(part.startswith("perdure") for part in Path(filename).parts[-3:-1])
    return not (ours or filename.startswith(("<", sys.prefix, sys.base_prefix)))
