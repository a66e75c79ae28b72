"""Which releases of Flower are supported, and the one message for any other."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

from tracekit.errors import TracekitError

_OLDEST, _NEWEST_TESTED = "1.22", "1.42"


def check_version() -> None:
    """Refuse a Flower that is too old, without importing it."""
    installed = _installed_version()
    if installed and _numbers(installed) < _numbers(_OLDEST):
        raise _unsupported(f"Flower {installed} is installed, which is too old.")


@contextmanager
def missing_names_explained() -> Iterator[None]:
    """Raise a TracekitError if the block fails because Flower, or a name in one of its modules, is not there."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, ImportError):
            module = error.name or ""
        else:
            module = error.obj.__name__ if isinstance(error.obj, ModuleType) else ""
        if module.partition(".")[0] != "flwr":
            raise
        installed = _installed_version()
        if installed is None:
            raise _unsupported("Flower is not installed.") from error
        missing = re.sub(r" \(.*\)$", "", str(error))  # Python adds the module's file.
        raise _unsupported(f"Flower {installed} is installed, and lacks what tracekit uses ({missing}).") from error


def _unsupported(problem: str) -> TracekitError:
    return TracekitError(
        f"{problem} tracekit supports Flower {_OLDEST} or later, and is tested up to {_NEWEST_TESTED}. "
        f"Install one with: pip install 'flwr>={_OLDEST},<={_NEWEST_TESTED}'"
    )


def _installed_version() -> str | None:
    for distribution in ("flwr", "flwr-nightly"):
        with suppress(PackageNotFoundError):
            return version(distribution)
    return None


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]
