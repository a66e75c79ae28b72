import pytest

from tracekit_formats import import_trace


@pytest.fixture
def read(tmp_path):
    """Imports a file with this content."""

    def run(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return import_trace(tmp_path / name, **options)

    return run
