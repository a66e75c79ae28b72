"""What an app's source code names, leaving out its comments."""

import ast
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tracekit.wording import squeezed
from tracekit_flower.project import files_of

_LONGEST_NAME = 40


@dataclass(frozen=True)
class SourceCode:
    """The Python files in `folder`. They are read when they are first needed."""

    folder: Path

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return SourceCode, (self.folder,)

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        nodes: list[ast.AST] = []
        for file in files_of(self.folder):
            if file.suffix == ".py":
                with (
                    suppress(OSError, SyntaxError, ValueError, RecursionError),
                    warnings.catch_warnings(action="ignore"),
                ):
                    nodes += ast.walk(ast.parse(file.read_bytes()))
        return nodes

    @cached_property
    def strings(self) -> frozenset[str]:
        """The strings that are short enough to be names."""
        values = (node.value for node in self._nodes if isinstance(node, ast.Constant))
        return frozenset(value for value in values if isinstance(value, str) and len(value) <= _LONGEST_NAME)

    @cached_property
    def words(self) -> frozenset[str]:
        """Those strings and all identifiers, squeezed."""
        names = (getattr(node, field, None) for node in self._nodes for field in ("id", "attr", "name", "arg"))
        return frozenset(squeezed(name) for name in {*self.strings, *names} if isinstance(name, str))

    @cached_property
    def node_defaults(self) -> dict[str, Any]:
        """The keys that are read as in `node_config.get("key", 1)`, with those defaults."""
        calls = [node for node in self._nodes if isinstance(node, ast.Call) and len(node.args) == 2]
        pairs = [call.args for call in calls if ast.unparse(call.func).endswith("node_config.get")]
        return {
            str(key.value): default.value
            for key, default in pairs
            if isinstance(key, ast.Constant) and isinstance(default, ast.Constant)
        }

    @cached_property
    def breaks(self) -> bool:
        """Whether any loop has a `break`."""
        return any(isinstance(node, ast.Break) for node in self._nodes)

    def assigns_item(self, key: str) -> bool:
        """Whether there is a statement such as `group[key] = ...`."""
        targets = (target for node in self._nodes if isinstance(node, ast.Assign) for target in node.targets)
        indices = (target.slice for target in targets if isinstance(target, ast.Subscript))
        return any(isinstance(index, ast.Constant) and index.value == key for index in indices)
