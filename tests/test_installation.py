"""The package as a user gets it: built, and installed outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_demo_and_a_replay(source, tmp_path):
    if source == "wheel":
        run("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, package)
    installed = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    names = "tracekit, tracekit_flower, tracekit_formats, tracekit_torch"
    places = run("-c", f"import {names}; print(*(each.__file__ for each in ({names})), sep='\\n')", **installed)
    assert [Path(place).parents[1] for place in places.splitlines()] == [site] * 4
    assert "everything" in run(site / "bin/tracekit", "demo", "-o", "demo.h5", **installed)
    replayed = run(site / "bin/tracekit", "replay", "demo.h5", "--only", "labels", "--rounds", 2, "--json", **installed)
    assert json.loads(replayed)["factors"] == ["labels"]
