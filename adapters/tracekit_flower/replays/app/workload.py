"""The user's own app as a replay's workload."""

import logging
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit.errors import ReplayError, TracekitError
from tracekit.files import claim_folder
from tracekit.format.trace import Trace
from tracekit.planning import Plan
from tracekit.planning.app_data import AppSamples, keeps_partitions
from tracekit.planning.factors import EPOCHS, LEARNING_RATE
from tracekit.planning.fleet import volumes_are_weights
from tracekit.planning.plans import PHASES
from tracekit.wording import counted
from tracekit_flower import engines
from tracekit_flower.config import Config
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.project import read_project
from tracekit_flower.recorder.server import values
from tracekit_flower.replays.app.advice import advise
from tracekit_flower.replays.app.client import AppClientMaker
from tracekit_flower.replays.app.configs import Configs, is_recording_of, make_configs, training_configs
from tracekit_flower.replays.app.data import AppData, Purpose, check_supply, discover
from tracekit_flower.replays.app.epochs import CountedPasses, EpochsMeans, OwnRecording, find_epochs_means
from tracekit_flower.replays.app.leftovers import find_leftovers
from tracekit_flower.replays.app.loading import AppImport
from tracekit_flower.replays.app.optimization import (
    OptimizationKeys,
    accumulation_handling,
    find_keys,
    optimizer_handling,
)
from tracekit_flower.replays.app.rates import extreme_turns, find_means
from tracekit_flower.replays.app.rehearsal import run_confined, scratch_mirror
from tracekit_flower.replays.app.server import run_server
from tracekit_flower.replays.app.source import SourceCode
from tracekit_flower.replays.app.trial.forecast import Forecaster
from tracekit_flower.replays.app.trial.passes import count_passes
from tracekit_flower.replays.app.trial.run import Findings, run_trial
from tracekit_flower.replays.differences import Differences, Expected, first_rates, recorded_accumulations
from tracekit_flower.replays.settings import Settings
from tracekit_flower.replays.strategies import parse_strategy, swapped_name
from tracekit_flower.replays.workload import Forecast

log = logging.getLogger("tracekit")


class AppWorkload:
    """An unmodified Flower app, for the fleet of the plan `outline`. It serves once.

    Its code runs only in a `sandbox`, and may change nothing outside its mirror but the paths that the user allows.
    """

    def __init__(self, trace: Trace, settings: Settings, outline: Plan, model_seed: int) -> None:
        self._project = project = read_project(settings.app or "")
        if settings.data is not None:
            keys = [key for key in project.config if any(word in key.lower() for word in ("data", "path", "dir"))]
            example = f"{(keys or ['KEY'])[0]}='{settings.data}'"
            raise TracekitError(
                "--data chooses the built-in workload's data set, and an app loads its own. Tell the app what to read "
                f'with --run-config or --node-config, as in --run-config "{example}".'
            )
        self._configs = make_configs(project, outline.ids, settings, trace, outline.kept)
        self._recording = OwnRecording.of(trace, project, self._configs)
        self._epochs = EpochsMeans()
        self._choice = parse_strategy(settings.strategy) if settings.strategy else None
        self._proximal_mu = self._choice.proximal_mu if self._choice else None
        if self._proximal_mu and not ("torch" in project.libraries or project.reads_proximal_mu):
            raise TracekitError(
                "Flower's FedProx only sends μ to the clients, and tracekit can add the proximal term to PyTorch apps "
                "alone. Add it to the app's loss, with μ from its message's config under \"proximal-mu\" (legacy: "
                '"proximal_mu"), or choose another --strategy.'
            )
        self._model_seed = model_seed
        # Under `run_simulation`, Flower knows neither the app's name nor its config.
        nameless = trace.run.source in ("deployment", "simulation") and not trace.run.config
        self._may_be_own = nameless or is_recording_of(project, trace.run)
        self._source, self._optimizers = SourceCode(project.folder), outline.optimization.names
        self._purpose = Purpose(list(trace.ids), outline.left, outline.clock is not None, volumes_are_weights(trace))
        self._allowed = [Path(path).expanduser().resolve() for path in settings.allowed_paths()]
        self.rounds = self._configs.round_keys.value(self._configs.run_config())
        self.ship = (project.folder,)
        engines.warm_up(*project.slow_imports)
        self._left_out = find_leftovers(project, trace, self._configs, self._allowed)

    @cached_property
    def rules(self) -> Rules:
        return Rules(Mirror(self._project.folder, self._allowed, left_out=self._left_out))

    @cached_property
    def _data(self) -> AppData:
        data = discover(self._project, self.rules, self._configs, self._purpose)
        if data.sets and not keeps_partitions(self._purpose.left):
            train, evaluate = counted(data.size("train"), "sample"), f"{data.size('evaluate'):,}"
            sizes = f"The app's data has {train} for training and {evaluate} for evaluation."
            log.info("%s", f"{sizes} {data.finding}".strip())
        return data

    @cached_property
    def _optimization(self) -> OptimizationKeys:
        if not self._configs.recorded:
            return OptimizationKeys()
        overrides, made = self._configs.overrides | self._configs.nodes.common, self._data.seen.optimizers
        return find_keys(self._client_config(), overrides, self._source, self._optimizers, made)

    def _client_config(self) -> Config:
        """What all clients find in their configs: the server's first request to train, the run's and the node's."""
        tables = training_configs(self._data.training.unpack()[0]) if self._data.training else []
        sent = {f"{table}.{key}".lstrip("."): value for table, config in tables for key, value in config.items()}
        return sent | self._configs.run_config() | self._configs.nodes.common

    @cached_property
    def _mirror(self) -> Mirror:
        """Where the replay runs. Rehearsals stay in the rules' mirror, so that they are no turn of a client's state."""
        return self.rules.mirror.clean()

    def describe(self) -> dict[str, Any]:
        config = values.settings(self._configs.common(), ())
        return {"workload": self._project.name, "model_seed": self._model_seed, "config": config}

    def own_values(self) -> dict[str, int | None]:
        """The app's own value of each scalar factor that is no multiple, where its run config tells."""
        config = self._configs.run_config()
        return {scalar.name: keys.value(config) for scalar, keys in self._configs.keys.items() if not scalar.relative}

    def differences(self, trace: Trace) -> Differences:
        """How the app, as it is set up now, differs from the recording."""
        configs, seen, keys = self._configs, self._data.seen, self._optimization
        config = self._client_config()
        compared = {key: value for key, value in configs.common().items() if key not in configs.optimization_keys()}
        source, may_be_own, accumulations = self._source, self._may_be_own, recorded_accumulations(trace)
        handling = {
            "optimizer": optimizer_handling(keys, config, source, self._optimizers, seen.optimizers, may_be_own),
            "accumulation": accumulation_handling(keys, config, source, accumulations, may_be_own),
        }
        strategy = swapped_name(seen.strategy, self._choice) if self._choice else seen.strategy
        rate_key = next((key for key in configs.keys[LEARNING_RATE].chosen if key in compared), None)
        expected = Expected(strategy, compared if may_be_own else {}, handling, rate_key=rate_key)
        return Differences(trace.run.strategy, trace.run.config, expected, first_rates(trace) if may_be_own else {})

    def classes(self) -> tuple[Mapping[str, int], Mapping[str, int]] | None:
        if not self._data.labelled():
            return None
        train, evaluate = self._data.classes("train"), self._data.classes("evaluate")
        # An app whose evaluation cannot be steered uses no evaluation shares, so any that are planned will do.
        return train, evaluate if any(evaluate.values()) else train

    def samples(self) -> AppSamples:
        return self._data.samples

    def data_digests(self) -> list[str]:
        """Hashes that differ if the app loads other labels, or other samples."""
        sets = [samples for sets in self._data.sets.values() for samples in sets.values()]
        return [f"{zlib.crc32(samples.codes.tobytes())}-{samples.digest}" for samples in sets]

    def label_names(self, plan: Plan) -> Mapping[str, str]:
        labels = {name: label for label, name in plan.label_map.items()}
        return {reported: labels[name] for reported, name in self._data.names().items() if name in labels}

    def client(self, plan: Plan) -> Callable[[], ClientApp]:
        check_supply(self._data, self._data.configured(self._configs), plan)
        self._settle_epochs(plan)
        self._note_overruled(plan)
        if LEARNING_RATE in plan.units:
            self._configs = self._with_rate_means(plan)
        return self._client_maker(plan, self._configs, self._mirror)

    def _settle_epochs(self, plan: Plan) -> None:
        """Find the means by which the app is to come to the plan's epochs, and go by them from now on."""

        def count() -> list[CountedPasses]:
            maker = self._client_maker(plan, self._configs, self._rehearsal_mirror())
            return count_passes(plan, replace(maker, data=self._data))

        self._epochs = find_epochs_means(plan, self._configs, self._data, self._source, self._recording, count)
        if self._recording and self._epochs.kind == "own":
            overrides = {**self._recording.settings, **self._configs.overrides}
            self._configs = replace(self._configs, overrides=overrides).keeping(EPOCHS)
        if (passes := self._epochs.passes) and (plan.caps or (plan.values[EPOCHS] != passes).any()):
            log.info(
                "The app trains for %s whatever the replay sets, so its DataLoader delivers the planned epochs in "
                "those. If a config key holds that number, name it with --epochs-key.",
                counted(passes, "epoch"),
            )

    def _rehearsal_mirror(self) -> Mirror:
        """For clients that may write, and so must not run where the replay will."""
        return scratch_mirror(self._mirror) if self._mirror is self.rules.mirror else self.rules.mirror

    def sandbox(self) -> Sandbox:
        """The process in which to `serve`."""
        return Sandbox(self.rules, self._project.slow_imports)

    def serve(self, grid: Grid, plan: Plan) -> None:
        config = replace(self._configs, rounds=plan.rounds).run_config()
        imported = AppImport(self._project, self._mirror)
        in_loop = run_server(imported, grid, config, plan.rounds, self._model_seed, self._choice)
        if not in_loop and self.rounds is None:
            log.warning(
                "The app chose its own number of rounds: its server has its own loop, and its run config has no key "
                "such as num-server-rounds for the replay to set."
            )

    def advice(self, factor: str) -> str:
        return advise(factor, self._configs, self._data)

    def forecasts(self, plan: Plan) -> list[Forecast]:
        """Whether the app will follow each factor, going by a trial. This is in place of a replay."""
        try:
            findings = self._trial(plan, prepare=True)
            advice = partial(advise, configs=self._configs, data=self._data, causes=self._causes(findings))
            return Forecaster(
                findings, self._configs, self._data, self._project.folder, advice, self._epochs
            ).forecasts(plan)
        finally:
            self.rules.mirror.remove()

    def with_causes(self, error: BaseException, plan: Plan) -> BaseException:
        """`error`, with what a trial shows in place of its general advice on scalar factors."""
        general = {scalar.name: self.advice(scalar.name) for scalar in self._configs.keys}
        text = str(error)
        if not isinstance(error, ReplayError) or not any(advice in text for advice in general.values()):
            return error
        causes = self._causes(self._trial(plan))
        for factor, advice in general.items():
            text = text.replace(advice, advise(factor, self._configs, self._data, causes))
        return ReplayError(text)

    def _causes(self, findings: Findings) -> dict[str, str]:
        return findings.causes(self._configs, self._project.folder)

    def _trial(self, plan: Plan, *, prepare: bool = False) -> Findings:
        """Run a trial. It must `prepare` the clients unless a replay has done so."""
        refusal = None
        try:
            if prepare:
                self.client(plan)
        except TracekitError as error:
            refusal = error
        # Samples that are left to the app are steered too, since its own partitions may be large.
        maker = self._client_maker(replace(plan, left=()) if self._data.sets else plan, self._configs, self._mirror)
        return run_trial(self, plan, maker, self._choice, refusal)

    def weighs_by_batches(self) -> bool:
        return self._data.arrays.weighs_by_batches

    def decides_epochs(self, *, fewer: bool) -> bool:
        return self._epochs.accepts(fewer=fewer)

    def _client_maker(self, plan: Plan, configs: Configs, mirror: Mirror) -> AppClientMaker:
        data = self._data.unsteered() if keeps_partitions(plan.left) else self._data
        return AppClientMaker(
            project=self._project,
            rules=self.rules,
            mirror=mirror,
            configs=replace(data.configured(configs), rounds=plan.rounds, optimization=self._optimization),
            data=replace(data, samples=AppSamples()),
            seed=plan.seed,
            model_seed=self._model_seed,
            totals=dict(zip(PHASES, plan.class_totals(), strict=True)),
            proximal_mu=self._proximal_mu,
            epochs=self._epochs,
        )

    def _with_rate_means(self, plan: Plan) -> Configs:
        """The configs with which each client gets its planned learning rate, and gets its multiple only once."""
        turns = extreme_turns(plan)
        if not self._data.training or not turns:
            return self._configs
        means = None
        # Rates that came to differ only in the course of the app's own run did so by its own doing.
        if not (self._may_be_own and turns[0].learning_rate == turns[1].learning_rate == 1):
            mirror = self._rehearsal_mirror()
            rehearse = partial(find_means, self._client_maker(plan, self._configs, mirror), self._data.training, turns)
            means = run_confined(self._project, self.rules, rehearse)
        if means is None:
            log.info("The app gives its clients their different learning rates by itself, so the replay leaves them.")
            return self._configs.keeping(LEARNING_RATE)
        return replace(self._configs, rate_means=means)

    def _note_overruled(self, plan: Plan) -> None:
        """Warn of each `--run-config` value that the replay replaces."""
        configs, first = self._configs, plan.assignment(0, 1)
        planned = [(scalar.name, keys, first.values[scalar.field]) for scalar, keys in configs.replaced().items()]
        for name, keys, value in [*planned, ("rounds", configs.round_keys, plan.rounds)]:
            for key in keys.among(configs.defaults | configs.overrides):
                if key in configs.overrides and (name in plan.factors or str(value) != str(configs.overrides[key])):
                    log.warning("The replay sets %s itself, so --run-config has no effect on it. Use --%s.", key, name)

    def collect(self, folder: Path) -> None:
        """Move what the app wrote to `folder`, or to a numbered one if that is taken, and delete the rest."""
        mirror = self._mirror
        try:
            if written := mirror.written():
                folder = claim_folder(folder)
                mirror.collect(written, folder)
                log.info("The app wrote %s, now in %s.", counted(len(written), "file"), folder)
        except OSError as error:
            mirror.keep()
            self.rules.mirror.keep()
            raise ReplayError(
                f"Cannot move the app's files to {folder}: {error.strerror}. They are still in {mirror.folder}."
            ) from error
        mirror.remove()
        self.rules.mirror.remove()
