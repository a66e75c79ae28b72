"""Package attributes that are imported on first use, so that each command pays only for what it needs."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def exports(package: str) -> tuple[list[str], Callable[[str], Any]]:
    """`__all__` and `__getattr__` for the names that a package imports under `if TYPE_CHECKING:` as themselves.

    They are read from the package's source, so that one list serves both type checkers and the running program.
    """
    module: Any = sys.modules[package]
    source = ast.parse(module.__spec__.loader.get_data(module.__file__))
    block = next(node for node in source.body if isinstance(node, ast.If))
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: str(node.module) for node in imports for alias in node.names if alias.asname}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    return list(homes), find
