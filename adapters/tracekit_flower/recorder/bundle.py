"""A copy of an app that has the recorder attached, and needs nothing but Flower on the nodes."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomli_w
from pathspec import GitIgnoreSpec

from tracekit.errors import TracekitError
from tracekit_flower.project import copy_folder, files_of, read_pyproject

PACKAGE = "tracekit_bundle"
# What Flower packs, and which must therefore be a real file. The rest may be gigabytes of data, and is linked.
_PACKED = (".py", ".toml", ".md", ".yaml", ".yml", ".json", ".jsonl", ".gitignore", "LICENSE")

_CLIENT = '''"""The app's own ClientApp, recorded."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from tracekit_bundle.tracekit_flower.recorder.client import declare, record_client

if "tracekit_flower" not in sys.modules and find_spec("tracekit_flower") is None:
    # This node has only Flower, so the recorder's names, which the app may import, are supplied here.
    def record(app, path=None, **options):
        return app if path or "server" in type(app).__module__ else record_client(app, **options)

    stand_in = sys.modules["tracekit_flower"] = ModuleType("tracekit_flower")
    vars(stand_in).update(declare=declare, record=record, record_metrics=lambda metrics: None)

app = record_client(import_module({module!r}).{attribute}, **{options!r})
'''

_SERVER = '''"""The app's own ServerApp, recorded."""

from importlib import import_module

try:
    from tracekit_flower.recorder.status import reporting
except ImportError as error:
    raise ImportError("The SuperLink's Python needs fl-tracekit, to write the trace.") from error

app = reporting(import_module({module!r}).{attribute}, **{options!r})
'''


def build(app: Path, target: Path, client: Mapping[str, Any], server: Mapping[str, Any]) -> None:
    """Make `target` a recorded copy of `app`. `client` and `server` are the keywords of the two halves."""
    if not (app / "pyproject.toml").is_file():
        raise TracekitError(f"{app} has no pyproject.toml. Name the folder of a Flower app.")
    document, settings = read_pyproject(app)
    if os.path.lexists(app / PACKAGE):
        raise TracekitError(f"{app / PACKAGE} is in the way: the recorder needs that name. Rename it.")
    rules = (app / ".gitignore").read_bytes() if (app / ".gitignore").is_file() else b""
    ignored = GitIgnoreSpec.from_lines(os.fsdecode(rules).splitlines())

    def is_copied(path: Path) -> bool:
        name = path.relative_to(app)
        if path.is_symlink() or path == target.parent or ignored.match_file(f"{name}/" if path.is_dir() else name):
            return False
        return _is_packed(path)

    copy_folder(app, target, is_copied, link=lambda path: None if path == target.parent else path)
    package, components = target / PACKAGE, settings["components"]
    vendor(["tracekit_flower.recorder.client"], package)
    for name, source, options in (("clientapp", _CLIENT, client), ("serverapp", _SERVER, server)):
        module, attribute = components[name].split(":")
        code = source.format(module=module, attribute=attribute, options=dict(options))
        (package / f"{name}.py").write_text(code, "utf-8")
        components[name] = f"{PACKAGE}.{name}:app"
    if isinstance(settings.get("fab-include"), list):
        settings["fab-include"].append(f"{PACKAGE}/**/*.py")
    # Older releases match these rules against full paths, where a line such as `tmp/` would drop the whole copy.
    kept = [re.sub(r"[][*?\\ ]", r"\\\g<0>", str(path)) for path in files_in(target)]
    exceptions = "".join(f"\n!/{path}\n!**/{target.name}/{path}" for path in kept)
    _replace(target / ".gitignore", rules + os.fsencode(exceptions))
    _replace(target / "pyproject.toml", tomli_w.dumps(document).encode())


def files_in(copy: Path) -> dict[Path, int]:
    """When each of the copy's own files was last written."""
    paths = files_of(copy, lambda path: not path.is_symlink())
    return {path.relative_to(copy): path.stat().st_mtime_ns for path in paths if not path.is_dir()}


def _is_packed(path: Path) -> bool:
    """Whether Flower may pack this file, or something in this folder."""
    if path.is_dir():
        return path.name != ".flwr" and any(file.name.endswith(_PACKED) for file in files_of(path))
    return path.name.endswith(_PACKED) and path.is_file()


def _replace(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)  # It may be a link to the user's own file.
    path.write_bytes(content)


def vendor(modules: Sequence[str], package: Path) -> None:
    """Copy `modules`, and those of ours that they import, into `package`, where they import each other."""
    pending, copied = list(modules), set()
    while pending:
        name = pending.pop()
        spec = find_spec(name)
        if name in copied or spec is None or spec.origin is None:
            continue
        copied.add(name)
        source = Path(spec.origin).read_text("utf-8")
        pending += _imported_by(source)
        file = package.joinpath(*name.split("."))
        file = file / "__init__.py" if spec.submodule_search_locations else file.with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(re.sub(r"(?m)^( *from )(?=tracekit)", rf"\1{package.name}.", source), "utf-8")
    for folder in (package, *filter(Path.is_dir, package.rglob("*"))):
        (folder / "__init__.py").touch()


def _imported_by(source: str) -> Iterator[str]:
    """The modules of ours that `source` imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("tracekit"):
            is_package = hasattr(import_module(node.module), "__path__")
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if is_package and find_spec(submodule) else node.module
