"""What a dry run says of each factor: whether the app will follow it, by what means, and what to change."""

from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType

from tracekit.planning import Plan
from tracekit.planning.factors import BATCH_SIZE, EPOCHS, FACTORS, SCALARS, Scalar
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.data import AppData
from tracekit_flower.replays.app.epochs import EpochsMeans
from tracekit_flower.replays.app.trial.causes import named
from tracekit_flower.replays.app.trial.reads import ALL, ASSIGNMENT
from tracekit_flower.replays.app.trial.run import Findings
from tracekit_flower.replays.verification import OWN_EPOCHS, UNTIMED
from tracekit_flower.replays.workload import Forecast
from tracekit_torch.steering.marks import Site

_SCALARS = {scalar.name: scalar for scalar in SCALARS}


class Forecaster:
    """Words the `findings` of a trial of the app in `folder`. `advice` is that of `Workload`."""

    def __init__(
        self,
        findings: Findings,
        configs: Configs,
        data: AppData,
        folder: Path,
        advice: Callable[[str], str],
        epochs: EpochsMeans,
    ) -> None:
        self._epochs = epochs
        self._findings, self._configs, self._data, self._folder, self._advice = findings, configs, data, folder, advice

    def forecasts(self, plan: Plan) -> list[Forecast]:
        return [self._forecast(factor, plan) for factor in FACTORS]

    def _forecast(self, factor: str, plan: Plan) -> Forecast:
        verdict = self._findings.verdicts.get(factor)
        if factor in plan.left:
            return Forecast(factor, "left to the app")
        # With participation off the replay still picks the clients, and stops if it cannot.
        if factor not in (*plan.factors, *plan.insisted) and (verdict is None or verdict.result == "follows"):
            return Forecast(factor, "off")
        if verdict is None and factor in ("volume", "labels") and not self._data.sets:
            return Forecast(factor, "does not follow", advice=self._advice(factor))
        if verdict is None:
            return Forecast(factor, "cannot be observed", advice=self._findings.failure)
        if verdict.result == "follows" and factor in (EPOCHS.name, "timing") and self._stops_early(plan):
            verdict = verdict._replace(result="cannot be observed")
        if verdict.result == "follows":
            return Forecast(factor, "follows", self._means(factor, plan))
        if factor == EPOCHS.name and verdict.result == "cannot be observed" and self._epochs.accepts(fewer=True):
            return Forecast(factor, verdict.result, advice=OWN_EPOCHS)
        advice = UNTIMED if factor == "timing" else self._advice(verdict.topic) if verdict.topic else ""
        return Forecast(factor, verdict.result, advice=f"{verdict.seen} {advice}".strip())

    def _stops_early(self, plan: Plan) -> bool:
        """Whether the app ends its own training when it sees fit. A short turn may then be as planned by chance."""
        mark = self._data.marks.get("train")
        return self._epochs.kind in ("own", "derived") and not plan.caps and bool(mark and mark.loops.may_stop)

    def _means(self, factor: str, plan: Plan) -> str:
        if factor == "participation":
            return self._findings.picks
        if factor == "timing":
            return "the simulated clock"
        if factor == EPOCHS.name and plan.caps and EPOCHS in self._configs.kept:
            return "the app's own number of steps, which is the recorded one"
        if factor == EPOCHS.name and plan.caps and self._epochs.kind in ("key", "passes") and self._loader():
            return f"{self._loader()}, which delivers the planned steps"
        if factor in _SCALARS:
            return self._scalar_means(_SCALARS[factor])
        if not self._data.sets:
            return "the app's own data, which is as planned"
        return self._loader() or self._arrays() or self._assignment() or self._training_call()

    def _scalar_means(self, scalar: Scalar) -> str:
        if scalar.name in self._findings.only_as_planned or scalar in self._configs.kept:
            return f"the app's own {scalar.plural}, which are as planned"
        if scalar == BATCH_SIZE and (loader := self._loader()):
            return loader
        if scalar == EPOCHS and self._epochs.passes:
            return f"the passes over {self._loader()}"
        if scalar.relative and self._configs.rate_means.scaling:
            return "the app's PyTorch optimizers, whose rates are multiplied"
        keys = self._configs.keys[scalar]
        evidence = self._findings.evidence(scalar)
        read = evidence.reads(keys)[-1]
        if read and read.key == ALL:
            read = read._replace(key=evidence.key_in(read.source, keys))
        return named(read) if read else self._assignment() or self._loader() or self._training_call()

    def _loader(self) -> str | None:
        mark = self._data.marks.get("train")
        if mark is None:
            return None
        return f"the DataLoader made at {_line_of(mark.site, self._folder)}" if mark.site else "the app's DataLoader"

    def _arrays(self) -> str | None:
        arrays = self._data.arrays.phases.get("train")
        if arrays is None:
            return None
        line, path = next(cut.spot for cut in arrays.cuts if cut.phase == "train")
        return f"the variable `{path[0]}`, narrowed before {line.file}:{line.number}"

    def _assignment(self) -> str | None:
        reads = (read for turn in self._findings.turns for read in turn.lookups.reads)
        return next((f"`assignment` at {read.line}" for read in reads if read.source == ASSIGNMENT), None)

    def _training_call(self) -> str:
        return "the app's training call"


def _line_of(site: Site, folder: Path) -> str:
    """As in "task.py:41"."""
    module = compile((folder / site.file).read_bytes(), site.file, "exec", dont_inherit=True)
    codes = [code for code in _nested(module) if code.co_qualname == site.function]
    lines = [line for code in codes for start, end, line in code.co_lines() if start <= site.instruction < end]
    return f"{site.file}:{lines[0]}" if len(lines) == 1 else f"{site.file}, in {site.function}"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
