"""A package lists its lazy names once, and imports each on first use."""

import subprocess
import sys

import pytest

import tracekit.format
from tracekit.format.writer import Writer


def test_the_names_imported_for_type_checkers_are_exported():
    assert {"load", "Writer"} <= set(tracekit.format.__all__)
    assert tracekit.format.Writer is Writer
    with pytest.raises(AttributeError, match="has no attribute 'missing'"):
        _ = tracekit.format.missing


def test_no_module_is_imported_before_one_of_its_names_is_used():
    script = "import sys, tracekit.format; print([name for name in sys.modules if name.startswith('tracekit.format.')])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
