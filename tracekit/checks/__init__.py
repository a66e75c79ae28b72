"""The format's rules, as checks on whole columns. `spec/rules.md` gives each under the same id."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit.checks.findings import Finding as Finding
    from tracekit.checks.validation import validate as validate

# Lazy because `validate` reads files through `tracekit.storage`, which applies the rules in this package.
_MODULES = {"Finding": "findings", "validate": "validation"}
__all__ = list(_MODULES)
__getattr__ = exports(__name__, _MODULES)
