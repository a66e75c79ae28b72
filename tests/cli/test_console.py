import io
import sys

import pytest
from rich.console import Console

from tracekit import Trace, save
from tracekit.cli import console

SENTENCE = "a long sentence " * 8 + "ends here."


@pytest.fixture
def drawn(monkeypatch):
    def draw(*, terminal):
        out = Console(file=io.StringIO(), width=40, force_terminal=terminal, color_system=None, markup=False)
        monkeypatch.setattr(console, "out", out)
        console.line(SENTENCE)
        console.table(["client", "note"], [["[red]", SENTENCE], ["b", ""]], text=(0, 1))
        return out.file.getvalue().splitlines()

    return draw


def test_a_pipe_gets_whole_sentences_and_no_trailing_spaces(drawn):
    assert drawn(terminal=False) == [f"  {SENTENCE}", "  client  note", f"  [red]   {SENTENCE}", "  b"]


def test_a_terminal_gets_indented_lines_that_fit(drawn):
    assert all(line.startswith("  ") and line == line.rstrip() and len(line) <= 40 for line in drawn(terminal=True))


def test_a_table_exported_to_a_terminal_cannot_control_it(cli, monkeypatch):
    path = save(Trace([{"id": "\x1b[2J"}]), "t.h5")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("export", path, "--table", "clients").out.splitlines()[1].startswith("\\x1b[2J,")


def test_help_describes_the_arguments(cli):
    assert "The reference trace." in cli("diff", "--help").out
