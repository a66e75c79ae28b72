"""The built-in workload's data, models and training. On the CPU it runs without importing torch."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit_torch.data.loading import load_data as load_data
    from tracekit_torch.data.splits import Data as Data
    from tracekit_torch.devices import check_device as check_device
    from tracekit_torch.devices import default_device as default_device
    from tracekit_torch.evaluation import evaluate as evaluate
    from tracekit_torch.jobs import DATA_NAMES as DATA_NAMES
    from tracekit_torch.jobs import MODELS as MODELS
    from tracekit_torch.jobs import Job as Job
    from tracekit_torch.jobs import Outcome as Outcome
    from tracekit_torch.jobs import Score as Score
    from tracekit_torch.jobs import Setup as Setup
    from tracekit_torch.models import initial_weights as initial_weights
    from tracekit_torch.modules import build_module as build_module
    from tracekit_torch.modules import tensors as tensors
    from tracekit_torch.training import train as train

_MODULES = {
    "DATA_NAMES": "jobs",
    "MODELS": "jobs",
    "Data": "data.splits",
    "Job": "jobs",
    "Outcome": "jobs",
    "Score": "jobs",
    "Setup": "jobs",
    "build_module": "modules",
    "check_device": "devices",
    "default_device": "devices",
    "evaluate": "evaluation",
    "initial_weights": "models",
    "load_data": "data.loading",
    "tensors": "modules",
    "train": "training",
}
__all__ = list(_MODULES)
__getattr__ = exports(__name__, _MODULES)
