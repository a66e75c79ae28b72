"""A study's folder: its runs, the copies of its traces, and its results."""

import fcntl
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.files import PathLike, numbered, write_atomically
from tracekit.format import fingerprint, load, save
from tracekit.format.trace import Trace
from tracekit_formats import write_csv

log = logging.getLogger("tracekit")
MARK = ".tracekit-study"
_RESULTS = ("study.json", "runs.csv", "curves.csv", "report.html", "figures")


class Folder:
    """Nothing is written until it is `claimed`, and nothing that was finished is ever deleted."""

    def __init__(self, path: PathLike, *, force: bool) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.exists() and not self.path.is_dir():
            raise TracekitError(f"{path} is a file. Name a folder for the study.")
        visible = self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir())
        if visible and not force and not (self.path / MARK).exists():
            raise TracekitError(
                f"{path} holds other things than a study. Name a new folder, or pass --force to write beside them."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other studies out, since they would take this one's unfinished runs for their own and delete them."""
        (self.path / "runs").mkdir(parents=True, exist_ok=True)
        with (self.path / MARK).open("a") as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TracekitError(f"Another study is running in {self.path}. Wait, or name a new folder.") from None
            yield

    def keep(self, trace: Trace, name: str) -> str:
        """Store a copy of an input, and return its path within the folder."""
        mark = fingerprint(trace)[-8:]
        relative = f"traces/{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:40]}-{mark}.h5"
        save(trace, self.path / relative, force=True)
        return relative

    def finished_run(self, key: str) -> Path | None:
        """The run with this key, if there is one that came to its end and is intact."""
        for path in sorted((self.path / "runs").glob(f"*-{key}.h5")):
            try:
                if load(path).run.finished:
                    return path
            except TracekitError:
                continue
        return None

    def publish(self, document: dict[str, Any], tables: dict[str, list[dict[str, Any]]]) -> None:
        """Write the results. Other results that are in the way move to a folder of their own."""
        text = (json.dumps(document, indent=2) + "\n").encode()
        path = self.path / "study.json"
        others = [self.path / name for name in _RESULTS if (self.path / name).exists()]
        if others and not (path.is_file() and path.read_bytes() == text):
            earlier = next(folder for folder in numbered(self.path / "earlier") if not folder.exists())
            earlier.mkdir()
            for other in others:
                other.rename(earlier / other.name)
            log.info("The results that were in this folder have moved to %s.", earlier)
        write_atomically(path, text)
        for name, rows in tables.items():
            write_csv(self.path / name, list(rows[0]), (list(row.values()) for row in rows))
