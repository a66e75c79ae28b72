"""Training for the built-in workload, and steering for other people's PyTorch code."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit_torch.workload.data import load_data as load_data
    from tracekit_torch.workload.jobs import DATA_NAMES as DATA_NAMES
    from tracekit_torch.workload.jobs import MODELS as MODELS
    from tracekit_torch.workload.jobs import Job as Job
    from tracekit_torch.workload.jobs import JobOutcome as JobOutcome
    from tracekit_torch.workload.jobs import Score as Score
    from tracekit_torch.workload.jobs import Setup as Setup
    from tracekit_torch.workload.models import initial_weights as initial_weights
    from tracekit_torch.workload.modules import build_module as build_module
    from tracekit_torch.workload.modules import tensors as tensors
    from tracekit_torch.workload.samples import Data as Data
    from tracekit_torch.workload.training import check_device as check_device
    from tracekit_torch.workload.training import default_device as default_device
    from tracekit_torch.workload.training import evaluate as evaluate
    from tracekit_torch.workload.training import train as train

__all__, __getattr__ = exports(__name__)
