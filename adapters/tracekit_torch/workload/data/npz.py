"""An `.npz` file of x_train, y_train, x_test and y_test. Nothing in it is ever unpickled."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from tracekit.errors import TracekitError
from tracekit_torch.workload.data.splits import Source

_HOW = "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."


def read_npz(path: Path) -> Source:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            if missing := [name for name in Source._fields if name not in names]:
                held = ", ".join(file.files[:8]) or "nothing"
                raise TracekitError(f"{path} has no {', '.join(missing)} (it holds {held}). {_HOW}")
            return Source(*(np.asarray(file[names[name]]) for name in Source._fields))
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise TracekitError(
                f"{path} holds Python objects, which are not safe to load. "
                "Save arrays of numbers or strings, such as labels.astype(str)."
            ) from error
        raise TracekitError(f"Cannot read {path} as an .npz file: {error}. {_HOW}") from error
