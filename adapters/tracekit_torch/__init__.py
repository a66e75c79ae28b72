"""Training for the built-in workload, and steering for other people's PyTorch code."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit_torch.workload.data.loading import load_data as load_data
    from tracekit_torch.workload.data.splits import Data as Data
    from tracekit_torch.workload.devices import check_device as check_device
    from tracekit_torch.workload.devices import default_device as default_device
    from tracekit_torch.workload.evaluation import evaluate as evaluate
    from tracekit_torch.workload.jobs import DATA_NAMES as DATA_NAMES
    from tracekit_torch.workload.jobs import MODELS as MODELS
    from tracekit_torch.workload.jobs import Job as Job
    from tracekit_torch.workload.jobs import Outcome as Outcome
    from tracekit_torch.workload.jobs import Score as Score
    from tracekit_torch.workload.jobs import Setup as Setup
    from tracekit_torch.workload.models import initial_weights as initial_weights
    from tracekit_torch.workload.modules import build_module as build_module
    from tracekit_torch.workload.modules import tensors as tensors
    from tracekit_torch.workload.training import train as train

_MODULES = {
    "DATA_NAMES": "workload.jobs",
    "MODELS": "workload.jobs",
    "Data": "workload.data.splits",
    "Job": "workload.jobs",
    "Outcome": "workload.jobs",
    "Score": "workload.jobs",
    "Setup": "workload.jobs",
    "build_module": "workload.modules",
    "check_device": "workload.devices",
    "default_device": "workload.devices",
    "evaluate": "workload.evaluation",
    "initial_weights": "workload.models",
    "load_data": "workload.data.loading",
    "tensors": "workload.modules",
    "train": "workload.training",
}
__all__ = list(_MODULES)
__getattr__ = exports(__name__, _MODULES)
