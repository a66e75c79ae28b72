"""From a trace and a choice of factors to what each client does in each round."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit.planning.factors import FACTORS as FACTORS
    from tracekit.planning.planner import available_factors as available_factors
    from tracekit.planning.planner import default_seed as default_seed
    from tracekit.planning.planner import plan as plan
    from tracekit.planning.plans import Plan as Plan

# Workers import `assignments` alone, and should not pay for SciPy and h5py.
__all__, __getattr__ = exports(__name__)
