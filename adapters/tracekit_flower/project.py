"""A Flower app on disk: reading it, listing its files, and copying it, for this machine or for a Ray cluster."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

from tracekit.errors import TracekitError
from tracekit.files import PathLike
from tracekit_flower.config import Config, flatten, read_toml

Component = Literal["serverapp", "clientapp"]
Selection = Callable[[Path], bool]
"""Says whether to take a file or a folder."""
MOST_MEGABYTES = 400  # Ray refuses packages of about 500 MB.
_OUR_PACKAGES = ("tracekit", "tracekit_flower", "tracekit_torch")
_SHIPPED_PACKAGE = "tracekit_shipped"
_TOOLING = (".git", ".mypy_cache", ".pytest_cache", ".ruff_cache")
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
_IMPORT = re.compile(r"^\s*(?:from\s+(\w+)[\w.]*\s+import\b|import\s+(\w[\w., ]*))", re.MULTILINE)
_PATCHED = frozenset({"torch", "flwr_datasets", "wandb", "mlflow", "neptune"})
_BRING_TORCH = frozenset({"torchvision", "lightning", "pytorch_lightning", "opacus", "monai", "transformers", "fastai"})
_TAKE_ARRAYS = frozenset({"sklearn", "keras", "tensorflow", "xgboost", "flwr_datasets"})
_PROXIMAL = re.compile(r"""["']proximal[-_]mu["']""")


@dataclass(frozen=True)
class Project:
    """What an app's pyproject.toml says, and what its source mentions."""

    folder: Path
    name: str
    """As Flower names a run of it, and so as the recorder does."""
    components: dict[Component, str]
    """Each as `module:attribute`."""
    config: Config
    roots: tuple[str, ...]
    """The folders, relative to the app's, from which its code is imported."""
    modules: frozenset[str]
    """The top-level names that belong to the app."""
    imports: frozenset[str]
    """The top-level names that its code imports, anywhere."""
    reads_proximal_mu: bool
    """Whether the clients' code names the key under which FedProx sends μ."""

    @property
    def libraries(self) -> frozenset[str]:
        """Those that the app uses, of the libraries that a replay patches."""
        return _PATCHED & (self.imports | ({"torch"} if self.imports & _BRING_TORCH else set()))

    @property
    def may_train_on_arrays(self) -> bool:
        """Whether it uses a library by which a replay can steer its samples without a DataLoader."""
        return not _TAKE_ARRAYS.isdisjoint(self.imports)

    @property
    def slow_imports(self) -> list[str]:
        """What every process that runs the app needs, and had better inherit than import."""
        torch = ["torch", "torch._dynamo"] if "torch" in self.libraries else []  # Its optimizers load the second.
        ours = ["tracekit_flower.replays.app.workload", "tracekit_flower.replays.run"]
        return [*torch, *sorted(self.imports & {"torchvision", "flwr_datasets"}), *ours]


def read_project(path: PathLike) -> Project:
    """The app in the folder `path`, as `--app` names it."""
    folder = Path(path).expanduser().resolve()
    if folder.name == "pyproject.toml":
        folder = folder.parent
    if not (folder / "pyproject.toml").is_file():
        problem = "has no pyproject.toml" if folder.is_dir() else "is not a folder"
        raise TracekitError(f"{path} {problem}. --app takes the folder of a Flower app, as `flwr run` does.")
    document, settings = read_pyproject(folder)
    components = {name: settings["components"][name] for name in get_args(Component)}
    packages = {re.split(r"[.:]", value)[0] for value in components.values()}
    in_src = any((folder / "src" / f"{name}{ending}").exists() for name in packages for ending in ("", ".py"))
    roots = (".", "src") if in_src else (".",)
    entries = [entry for root in roots for entry in (folder / root).iterdir()]
    modules = {entry.stem for entry in entries if entry.suffix == ".py" or (entry / "__init__.py").is_file()}
    modules |= packages & {entry.name for entry in entries}
    code = [file for file in files_of(folder) if file.suffix == ".py" and file.is_file()]
    sources = {file: file.read_text("utf-8", "replace") for file in code}
    server, client = (value.partition(":")[0].rpartition(".")[2] for value in components.values())
    name = _table(document, "project").get("name", folder.name)
    return Project(
        folder=folder,
        name=f"{settings['publisher']}/{name}" if settings.get("publisher") else str(name),
        components=components,
        config=flatten(_table(settings, "config")),
        roots=roots,
        modules=frozenset(modules),
        imports=frozenset(name for text in sources.values() for name in _imports(text)),
        reads_proximal_mu=any(
            _PROXIMAL.search(text) for file, text in sources.items() if file.stem != server or server == client
        ),
    )


def read_pyproject(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """An app's pyproject.toml and, as a part of that, its [tool.flwr.app], which must name both components."""
    file = folder / "pyproject.toml"
    document = read_toml(file)
    settings = _table(document, "tool", "flwr", "app")
    for name in get_args(Component):
        if not re.fullmatch(r"[\w.-]+:[\w.]+", str(_table(settings, "components").get(name))):
            raise TracekitError(
                f"{file} does not say where the app's {name} is. Under [tool.flwr.app.components] it needs a line "
                f'such as {name} = "my_app.{name.removesuffix("app")}_app:app".'
            )
    return document, settings


def _table(table: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        table = table.get(key)
        if not isinstance(table, dict):
            return {}
    return table


def _imports(text: str) -> Iterator[str]:
    for single, several in _IMPORT.findall(text):
        yield from [single] if single else re.findall(r"(?:^|,)\s*(\w+)", several)


def files_of(folder: Path, takes: Selection = lambda path: True, *, follow_links: bool = False) -> Iterator[Path]:
    """The files and folders in an app's `folder`, parents first.

    Left out with all that they hold are version control, caches, environments, and whatever `takes` refuses.
    So are links to folders, unless they are to be followed.
    """
    return (path for path, is_taken in _walk(folder, takes, follow_links) if is_taken)


def copy_folder(
    folder: Path, target: Path, takes: Selection, link: Callable[[Path], Path | None], *, follow_links: bool = False
) -> None:
    """Copy what `files_of` lists into `target`. In the place of each thing left out goes a link to `link(path)`."""
    target.mkdir(parents=True, exist_ok=True)
    for path, is_taken in _walk(folder, takes, follow_links):
        copy = target / path.relative_to(folder)
        if is_taken and path.is_dir():
            copy.mkdir()
        elif is_taken:
            shutil.copy2(path, copy)
        elif destination := link(path):
            copy.symlink_to(destination)


def _walk(
    folder: Path, takes: Selection, follow_links: bool, above: frozenset[Path] = frozenset()
) -> Iterator[tuple[Path, bool]]:
    """Each entry, and whether it is taken. Bytecode is passed over, and a folder that cannot be read is empty."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    above |= {folder.resolve()}
    _, folders, files = next(os.walk(folder), ("", [], []))
    for path in (folder / name for name in sorted(files)):
        yield path, takes(path)
    for path in (folder / name for name in sorted(folders) if name != "__pycache__"):
        is_reached = path.resolve() not in above if follow_links else not path.is_symlink()
        is_taken = is_reached and not _is_tooling(path) and takes(path)
        yield path, is_taken
        if is_taken:
            yield from _walk(path, takes, follow_links, above)


def _is_tooling(folder: Path) -> bool:
    return folder.name in _TOOLING or any(os.path.lexists(folder / sign) for sign in _ENVIRONMENT_SIGNS)


def stage(folders: Sequence[Path], scratch: Path) -> list[str]:
    """Copy our packages and `folders` into `scratch`, and return the packages for Ray's `py_modules`.

    The machines of a cluster share no disk with this one, so links are followed.
    """
    sources = {scratch / name: source for name in _OUR_PACKAGES if (source := _package(name))}
    packages = [*sources, scratch / _SHIPPED_PACKAGE]
    sources |= {scratch / _SHIPPED_PACKAGE / _shipped_name(folder): folder for folder in folders}
    size = 0
    for source in sources.values():
        for file in files_of(source, follow_links=True):
            size += file.stat().st_size if file.is_file() else 0
            if size > MOST_MEGABYTES * 1e6:
                raise TracekitError(
                    f"{source} holds over {MOST_MEGABYTES} MB, too much to send to the Ray cluster. "
                    "Move its data out, to a path that every machine has."
                )
    (scratch / _SHIPPED_PACKAGE).mkdir()
    (scratch / _SHIPPED_PACKAGE / "__init__.py").touch()
    for target, source in sources.items():
        copy_folder(source, target, lambda path: path.is_file() or path.is_dir(), lambda path: None, follow_links=True)
    return [str(package) for package in packages]


def shipped(folder: Path) -> Path:
    """Where a client finds a `folder` that was given to `stage`: its copy on a Ray cluster, or else itself."""
    package = _package(_SHIPPED_PACKAGE)
    if package and (package / _shipped_name(folder)).is_dir():
        return package / _shipped_name(folder)
    return folder


def _package(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _shipped_name(folder: Path) -> Path:
    return Path(sha256(os.fsencode(folder)).hexdigest()[:16], folder.name)
