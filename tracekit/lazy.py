"""Package attributes that are imported on first use, so that each command pays only for what it needs."""

import ast
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def typed_exports(package: str) -> tuple[list[str], Callable[[str], Any]]:
    """`__all__` and `__getattr__` for the names that a package imports from its modules under `if TYPE_CHECKING:`.

    They are read from the package's source, so that one list serves both type checkers and the running program.
    """
    module: Any = sys.modules[package]
    source = ast.parse(module.__spec__.loader.get_data(module.__file__))
    block = next(node for node in source.body if isinstance(node, ast.If))
    modules = {
        alias.name: node.module.removeprefix(f"{package}.")
        for node in block.body
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }
    return list(modules), exports(package, modules)


def exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each name in the submodule that `modules` gives for it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
