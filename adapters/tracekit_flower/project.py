"""A Flower app on disk: what its pyproject.toml says, and what its source mentions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tracekit.errors import TracekitError
from tracekit.files import PathLike
from tracekit_flower.config import Config, flatten, read_toml
from tracekit_flower.confinement.mirror import files_of

Component = Literal["serverapp", "clientapp"]
_IMPORT = re.compile(r"^\s*(?:from\s+(\w+)[\w.]*\s+import\b|import\s+(\w[\w., ]*))", re.MULTILINE)
_PATCHED = frozenset({"torch", "flwr_datasets", "wandb", "mlflow", "neptune"})
_BRING_TORCH = frozenset({"torchvision", "lightning", "pytorch_lightning", "opacus", "monai", "transformers", "fastai"})
_PROXIMAL = re.compile(r"""["']proximal[-_]mu["']""")


@dataclass(frozen=True)
class Project:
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
    def slow_imports(self) -> list[str]:
        """What every process that runs the app needs, and had better inherit than import."""
        torch = ["torch", "torch._dynamo"] if "torch" in self.libraries else []  # Its optimizers load the second.
        ours = ["tracekit_flower.replays.app.workload", "tracekit_flower.replays.run"]
        return [*torch, *sorted(self.imports & {"torchvision", "flwr_datasets"}), *ours]


def read_project(path: PathLike) -> Project:
    """The app in the folder `path`."""
    folder = Path(path).expanduser().resolve()
    folder = folder.parent if folder.name == "pyproject.toml" else folder
    file = folder / "pyproject.toml"
    if not file.is_file():
        problem = "has no pyproject.toml" if folder.is_dir() else "is not a folder"
        raise TracekitError(f"{path} {problem}. --app takes the folder of a Flower app, as `flwr run` does.")
    document = read_toml(file)
    components: dict[Component, str] = {name: _reference(document, name, file) for name in ("serverapp", "clientapp")}
    packages = {re.split(r"[.:]", value)[0] for value in components.values()}
    in_src = any((folder / "src" / f"{name}{ending}").exists() for name in packages for ending in ("", ".py"))
    roots = (".", "src") if in_src else (".",)
    entries = [entry for root in roots for entry in (folder / root).iterdir()]
    modules = {entry.stem for entry in entries if entry.suffix == ".py" or (entry / "__init__.py").is_file()}
    modules |= packages & {entry.name for entry in entries}
    sources = {
        file: file.read_text("utf-8", "replace") for file in files_of(folder) if file.suffix == ".py" and file.is_file()
    }
    server, client = (components[name].partition(":")[0].rpartition(".")[2] for name in components)
    name = _table(document, "project").get("name", folder.name)
    publisher = _table(document, "tool", "flwr", "app").get("publisher")
    return Project(
        folder=folder,
        name=f"{publisher}/{name}" if publisher else str(name),
        components=components,
        config=flatten(_table(document, "tool", "flwr", "app", "config")),
        roots=roots,
        modules=frozenset(modules),
        imports=frozenset(name for text in sources.values() for name in _imports(text)),
        reads_proximal_mu=any(
            _PROXIMAL.search(text) for file, text in sources.items() if file.stem != server or server == client
        ),
    )


def _imports(text: str) -> Iterator[str]:
    for single, several in _IMPORT.findall(text):
        yield from [single] if single else re.findall(r"(?:^|,)\s*(\w+)", several)


def _table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = value if isinstance(value := document.get(key), dict) else {}
    return document


def _reference(document: dict[str, Any], name: str, file: Path) -> str:
    value = _table(document, "tool", "flwr", "app", "components").get(name)
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]+:[\w.]+", value):
        raise TracekitError(
            f"{file} does not say where the app's {name} is. Under [tool.flwr.app.components] it needs a line such as "
            f'{name} = "my_app.{name.removesuffix("app")}_app:app".'
        )
    return value
