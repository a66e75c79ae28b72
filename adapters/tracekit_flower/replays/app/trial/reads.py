"""Seeing where an app looks for its settings: which keys of its configs, which files, and which parsers."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import ConfigRecord, Context, Message
from flwr.common import FitIns

from tracekit.patches import patched
from tracekit_flower.replays.app.assignment import Work

RUN_CONFIG, NODE_CONFIG, MESSAGE = "run config", "node config", "message"
FILE, ARGUMENT, ASSIGNMENT = "file", "argument", "assignment"
ALL = "*"
"""In the place of a key, when the app goes through a whole config, as it does to copy it."""
_SETTINGS_FILES = (".toml", ".yaml", ".yml", ".json", ".ini", ".cfg", ".conf", ".env")


class Read(NamedTuple):
    """One look at a setting."""

    source: str
    key: str
    """Or the name of a file or an argument."""
    line: str
    """Where in the app's code, as in "task.py:41"."""


@dataclass
class Reads:
    """What the code in `folder` has looked at, in order."""

    folder: Path
    seen: dict[Read, None] = field(default_factory=dict)

    def note(self, source: str, key: str) -> None:
        """Note a look, unless it is Flower's or ours."""
        prefix = f"{self.folder}{os.sep}"
        for frame, number in traceback.walk_stack(sys._getframe()):
            module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
            if file.startswith(prefix):
                read = Read(source, key, f"{file.removeprefix(prefix)}:{number}")
                if read._replace(key=ALL) not in self.seen:  # A copy looks up every key.
                    self.seen[read] = None
                return
            if module.startswith("tracekit") and module != __name__ and source not in (FILE, ASSIGNMENT):
                return
            if module.startswith(("flwr.serverapp", "flwr.server.", "flwr.client", "importlib._")):
                return

    def take(self) -> list[Read]:
        """What has been looked at since the last call."""
        seen, self.seen = list(self.seen), {}
        return seen

    def config(self, source: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of `values` that notes each look at it."""
        config = _WatchedConfig(values)
        config.note = lambda key: self.note(source, key)
        return config

    @contextmanager
    def of_call(self, message: Message, context: Context) -> Iterator[None]:
        """Watch the configs of one call of a client."""
        records = [id(record) for record in message.content.config_records.values()]
        make_instructions, make_work = FitIns.__init__, Work.__init__

        def noting(name: str, key_of: Callable[..., str]) -> Callable[..., Any]:
            method = getattr(ConfigRecord, name)

            def noted(record: ConfigRecord, *args: Any) -> Any:
                if id(record) in records:
                    self.note(MESSAGE, key_of(*args))
                return method(record, *args)

            return noted

        def watched_instructions(instructions: FitIns, *args: Any, **kwargs: Any) -> None:
            make_instructions(instructions, *args, **kwargs)
            instructions.config = self.config(MESSAGE, instructions.config)

        def noted_work(work: Work, *args: Any, **kwargs: Any) -> None:
            self.note(ASSIGNMENT, "")
            make_work(work, *args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(patched(context, "run_config", self.config(RUN_CONFIG, context.run_config)))
            stack.enter_context(patched(context, "node_config", self.config(NODE_CONFIG, context.node_config)))
            stack.enter_context(patched(ConfigRecord, "__getitem__", noting("__getitem__", str)))
            for name in ("keys", "items", "values", "copy", "__iter__"):
                stack.enter_context(patched(ConfigRecord, name, noting(name, lambda: ALL)))
            stack.enter_context(patched(FitIns, "__init__", watched_instructions))
            stack.enter_context(patched(Work, "__init__", noted_work))
            yield

    def watch_process(self) -> None:
        """Note, for good, the settings files that the app opens and the arguments that it parses."""
        parse = argparse.ArgumentParser.parse_known_args

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event == "open" and isinstance(args[0], str | Path) and str(args[0]).endswith(_SETTINGS_FILES):
                file = Path(args[0]).absolute()
                if file.is_relative_to(self.folder):
                    self.note(FILE, str(file.relative_to(self.folder)))

        def noted_parse(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
            parsed = parse(parser, *args, **kwargs)
            for name in vars(parsed[0]):
                self.note(ARGUMENT, name)
            return parsed

        sys.addaudithook(audit)
        self._for_good = ExitStack()
        self._for_good.enter_context(patched(argparse.ArgumentParser, "parse_known_args", noted_parse))


class _WatchedConfig(dict[str, Any]):
    note: Callable[[str], None]

    def __getitem__(self, key: str) -> Any:
        self.note(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.note(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        self.note(ALL)
        return super().__iter__()

    def keys(self) -> Any:
        self.note(ALL)
        return super().keys()

    def items(self) -> Any:
        self.note(ALL)
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        """What is copied or saved is a plain dict."""
        return dict, (dict(self.items()),)
