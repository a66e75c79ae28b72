"""What the clients really did, as the recorder saw it, against what the plan asked of them."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracekit.errors import ReplayError
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment
from tracekit.planning.factors import BATCH_SIZE, EPOCHS, SCALARS, Scalar
from tracekit.planning.participation import OK, PHASES
from tracekit.planning.steps import capped_work
from tracekit.planning.timing import Clock
from tracekit.schema import ClientRound, Phase, Profile, Round, Status
from tracekit.wording import counted, listed
from tracekit_flower.recorder.profiles import read_profile
from tracekit_flower.recorder.server.messages import Report
from tracekit_flower.replays.workload import Workload

log = logging.getLogger("tracekit")
_SCALARS = {scalar.name: scalar for scalar in SCALARS if not scalar.relative}
# The profile's field for each factor that one report can show.
_FIELDS: dict[Phase, dict[str, str]] = {
    "train": {
        **{name: scalar.field for name, scalar in _SCALARS.items()},
        "volume": "volume",
        "labels": "label_counts",
    },
    "evaluate": {"volume": "eval_volume", "labels": "eval_label_counts"},
}
_WORK = (BATCH_SIZE.name, EPOCHS.name, "volume")
_EXACT = (None, "declared", "inferred")
UNTIMED = (
    "The simulated times are for the planned batch sizes, epochs and volumes, and not every client was seen to do "
    "that much work."
)
OWN_EPOCHS = (
    "The app itself decides how long it trains, as with early stopping, stragglers or a fixed number of steps. The "
    "replay accepts that."
)


@dataclass
class _Observed:
    """One client's turn. Under secure aggregation it answers several times a round, and trains only once."""

    client: int
    planned: dict[str, Any]
    cap: int | None
    """The steps that take the place of the planned epochs."""
    reported: bool = False
    found: dict[str, Any] = field(default_factory=dict)
    """By factor, with the values that were seen only in part."""
    exact: dict[str, Any] = field(default_factory=dict)

    def confirmed(self) -> set[str]:
        return {factor for factor, value in self.exact.items() if value == self.planned[factor]}


class Verification:
    """A factor counts as applied only if it was seen to hold for every client that trained, and nobody was seen
    to evaluate on other samples than the planned ones.

    A `plain_loop` is known to take exactly one step for each batch.
    """

    def __init__(self, plan: Plan, workload: Workload, *, plain_loop: bool) -> None:
        self.plan, self.workload, self._plain_loop = plan, workload, plain_loop
        self._required = {*plan.factors, *plan.insisted}
        self._kept = set(plan.left)
        self._labels = {name: label for label, name in plan.label_map.items()}
        self._reported = workload.label_names(plan)
        self._unsteered = bool(workload.advice("steering"))
        self._turns: dict[tuple[int, Phase, str], _Observed] = {}
        self._closed = 0
        self._units: dict[Scalar, tuple[float, set[float]]] = {}
        self._by_turn = {scalar: TurnSchedule(scalar) for scalar in plan.units}
        self._seen: set[str] = set()
        self._unseen: set[str] = set()
        self._noted: set[str] = set()

    def compare(self, assignment: Assignment, phase: Phase, report: Report | None) -> str | None:
        """Take in one reply, and say what is wrong with it, if anything."""
        counts = {self._labels[name]: count for name, (_, count) in getattr(assignment, phase).items() if count}
        planned = {scalar.name: assignment.values[scalar.field] for scalar in self.plan.values}
        planned |= {"volume": sum(counts.values()), "labels": counts}
        observed = _Observed(assignment.index, planned, assignment.steps if counts else None)
        turn = self._turns.setdefault((assignment.round, phase, assignment.id), observed)
        if report is None:
            return None
        if report.id != assignment.id:
            return self._failed(
                ["participation"], assignment.round, f"client {report.id} answered in place of client {assignment.id}"
            )
        turn.reported = True
        profile = read_profile(report.profile)
        for scalar in self.plan.units:
            if getattr(profile, scalar.field) is not None:
                turn.found[scalar.name] = getattr(profile, scalar.field)
        problems = self._compare_values(assignment, phase, profile, turn)
        if phase == "train" and report.steps is not None and not problems:
            compare_steps = self._compare_steps if turn.cap is None else self._compare_cap
            problems = compare_steps(assignment, report.steps, profile, turn)
        return "\n".join(reversed(dict.fromkeys(reversed(problems)))) or None

    def _compare_values(self, assignment: Assignment, phase: Phase, profile: Profile, turn: _Observed) -> list[str]:
        trains, problems = phase == "train", []
        for factor, name in _FIELDS[phase].items():
            found, origin, wanted = getattr(profile, name), profile.origins.get(name), turn.planned[factor]
            # A partial evaluation may be that of another loader altogether.
            if found is None or not (origin in _EXACT or (trains and origin == "partial")):
                continue
            if factor == EPOCHS.name and turn.cap is not None:
                continue
            if isinstance(found, dict):
                found = {self._reported.get(label, label): count for label, count in found.items() if count}
            turn.found[factor] = found
            if origin in _EXACT:
                turn.exact[factor] = found
            if factor in self._kept or found == wanted:
                continue
            if _may_agree(factor, found, wanted, turn.planned["volume"], partial=origin == "partial"):
                continue
            did = "had" if trains else "evaluated on"
            seen = f"client {assignment.id} {did} {_worded(factor, found)}, and the plan has {_worded(factor, wanted)}"
            if factor == EPOCHS.name and self.workload.decides_epochs(fewer=found < wanted):
                self._accept_epochs(seen)
            elif factor in self._required:
                problems.append(self._failed([factor], assignment.round, seen))
                problems.append(self.workload.advice(factor if trains else "evaluation"))
            else:
                self.note(factor, f"The factor {factor} is off, and the app goes its own way there: {seen}.")
        return problems

    def _accept_epochs(self, seen: str) -> None:
        """If the factor is on, it is now unverified, and `explain_unverified` says why."""
        if EPOCHS.name not in self.plan.factors:
            self.note(EPOCHS.name, f"{OWN_EPOCHS} For example, {seen}.")

    def _compare_cap(self, assignment: Assignment, steps: int, profile: Profile, turn: _Observed) -> list[str]:
        """A turn that has a number of steps in place of its epochs is verified by them."""
        if steps * (profile.accumulation or 1) == turn.cap:
            turn.exact[EPOCHS.name] = turn.planned[EPOCHS.name]
            return []
        seen = f"client {assignment.id} took {counted(steps, 'optimizer step')}, and the plan has {turn.cap:,}"
        if not self._plain_loop:
            self._accept_epochs(seen)
        elif EPOCHS.name in self._required:
            return [self._failed([EPOCHS.name], assignment.round, seen), self.workload.advice("steps")]
        return []

    def _compare_steps(self, assignment: Assignment, steps: int, profile: Profile, turn: _Observed) -> list[str]:
        """Values that were only declared, and batches that were only loaded, must show in the optimizer's steps."""
        if not turn.exact.keys() >= set(_WORK):
            return []
        size, epochs, volume = (turn.exact[factor] for factor in _WORK)
        batches = epochs * math.ceil(volume / size)
        # An app may drop each epoch's last batch, and the batches that do not fill a last accumulated step.
        fewest = batches if self._plain_loop else epochs * (volume // size // (profile.accumulation or 1))
        declared = any(profile.origins.get(_FIELDS["train"][factor]) == "declared" for factor in _WORK)
        if assignment.batches and not self._plain_loop:
            fewest = min(fewest, epochs * assignment.batches)
        if fewest <= steps and (steps <= batches or not declared):
            return []
        turn.exact.clear()
        seen = (
            f"client {assignment.id} took {counted(steps, 'optimizer step')}, and {counted(epochs, 'epoch')} of "
            f"{counted(volume, 'sample')} at batch size {size:,} would take {batches:,}"
        )
        doubted = [factor for factor in _FIELDS["train"] if factor in self._required]
        # Several steps on one batch, or a batch that is skipped on purpose, cannot be told from a mistake.
        if doubted and (self._plain_loop or (declared and steps < fewest)):
            return [self._failed(doubted, assignment.round, seen), self.workload.advice("steps")]
        if doubted:
            self.note("steps", f"The clients' work cannot be verified: in round {assignment.round}, {seen}.")
        return []

    def note(self, topic: str, text: str) -> None:
        """Tell the user, once a topic."""
        if topic not in self._noted:
            self._noted.add(topic)
            log.warning("%s", text)

    def close(self, round: Round) -> None:
        """Take in a finished round as it is stored. Raise if it is not the planned one."""
        turns = {key[1:]: self._turns.pop(key) for key in list(self._turns) if key[0] <= round.round}
        if not round.round:
            return
        self._check_participants(round)
        entries = [(entry, turns[entry.phase, entry.id]) for entry in round.clients if (entry.phase, entry.id) in turns]
        for entry, turn in entries:
            if not turn.reported:  # Nothing shows that it was this client that answered.
                self._unseen.add("participation")
            if entry.phase == "train":
                confirmed = turn.confirmed()
                self._seen |= confirmed
                self._unseen |= _FIELDS["train"].keys() - confirmed
                self._check_data(round.round, entry, turn)
        self._seen.add("participation")
        trained = {entry.id: turn for entry, turn in entries if entry.phase == "train"}
        for scalar in self.plan.units:
            self._check_multiples(scalar, round.round, trained)
        if self.plan.clock:
            self._check_clock(self.plan.clock, round, entries)

    def _check_participants(self, round: Round) -> None:
        skipped = range(self._closed + 1, round.round) if "participation" in self.plan.factors else ()
        self._closed = round.round
        for stored in (*(Round(round=number) for number in skipped), round):
            planned, found = _statuses(self.plan, stored, "train")
            if found.keys() != planned.keys():
                wanted, asked = (listed(list(ids), 6) or "nobody" for ids in (planned, found))
                seen = f"the plan has {wanted} train, but the server asked {asked}"
                advice = "It must send a training message to every client that it samples, once a round."
            elif found != planned:
                name = next(name for name in planned if found[name] != planned[name])
                seen = f"the turn of client {name} ended as {found[name]!r}, and the plan has {planned[name]!r}"
                advice = "The server must wait for every reply, and a client must fail only when the plan says so."
            else:
                continue
            raise ReplayError(f"{self._failed(['participation'], stored.round, seen)} {advice}")
        if self.plan.turns(round.round, "evaluate") and not as_planned(self.plan, round, "evaluate"):
            self.note(
                "evaluate",
                f"The app did not evaluate on its clients in round {round.round}, where the trace does. Such turns are "
                "left out of the replay, and of its clock.",
            )

    def _check_multiples(self, scalar: Scalar, number: int, turns: Mapping[str, _Observed]) -> None:
        """A round's clients must have had their planned multiples of one value, whatever that is."""
        name = scalar.name
        known = {client: turn for client, turn in turns.items() if name in turn.found}
        if len(known) < len(turns):
            self._unseen.add(name)
        for client, turn in known.items():
            self._by_turn[scalar].add(client, turn.found[name], turn.planned[name])
        first = max(known, key=lambda client: known[client].planned[name], default=None)
        if first is None or not known[first].planned[name]:
            return
        unit = known[first].found[name] / known[first].planned[name]
        for client, turn in known.items():
            found, wanted = turn.found[name], unit * turn.planned[name]
            if not (scalar.agrees(found, wanted, turn.planned["volume"]) or self._by_turn[scalar].holds):
                had, its, planned = map(scalar.phrase.format, (found, known[first].found[name], wanted))
                seen = f"client {client} had {had}, and beside client {first} with {its} the plan has {planned}"
                raise ReplayError(f"{self._failed([name], number, seen)}\n{self.workload.advice(name)}")
        # With one client a round, the multiples show only in a unit that holds from round to round.
        earlier_unit, multiples = self._units.get(scalar, (unit, set()))
        multiples = multiples if scalar.agrees(unit, earlier_unit, 0) else set()
        multiples |= {turn.planned[name] for turn in known.values()}
        self._units[scalar] = unit, multiples
        if unit and not scalar.agrees(min(multiples), max(multiples), 0):
            self._seen.add(name)

    def _check_data(self, number: int, entry: ClientRound, turn: _Observed) -> None:
        """Where a client's samples were not seen, the count in its reply must not speak against the plan.

        Data that cannot be steered is the plan's only by chance, as in an app's own recording, so that must be shown.
        """
        confirmed, volume = turn.confirmed(), turn.planned["volume"]
        doubted = [factor for factor in ("volume", "labels") if factor in self._required - confirmed]
        count, agreeing = turn.found.get("volume", entry.weight), {volume}
        if not doubted or ("volume" in turn.found and not self._unsteered):
            return
        if self.workload.weighs_by_batches():
            return
        if not self._unsteered:  # Some apps weigh their clients alike, or by their batches, or by all their epochs.
            batches = volume / turn.planned[BATCH_SIZE.name]
            agreeing |= {None, 1, math.floor(batches), math.ceil(batches), volume * turn.exact.get(EPOCHS.name, 1)}
        if count not in agreeing:
            said = "did not say how many samples it had" if count is None else f"reported {count:,.0f} samples"
            seen = f"client {entry.id} {said}, and the plan has {volume:,}"
        elif self._unsteered and "labels" in doubted and "labels" not in turn.found:
            doubted, seen = ["labels"], f"client {entry.id} trained on whatever labels the app loaded"
        else:
            return
        raise ReplayError(f"{self._failed(doubted, number, seen)}\n{self.workload.advice(','.join(doubted))}")

    def _check_clock(self, clock: Clock, round: Round, entries: Sequence[tuple[ClientRound, _Observed]]) -> None:
        """The stored times must be what the recorded speeds give for the work that the clients were seen to do."""
        stored, expected = [round.simulated_seconds], [clock.server_seconds(round.round)]
        for phase in PHASES:
            if not as_planned(self.plan, round, phase):
                continue
            timed = [(entry, turn) for entry, turn in entries if entry.phase == phase]
            clients = np.array([turn.client for _, turn in timed], np.int64)
            work = np.array([self._work(clock, entry, turn) for entry, turn in timed], np.float64)
            stored += [entry.simulated_seconds for entry, _ in timed]
            expected += clock.turns(round.round, phase, clients, np.full(len(timed), OK), work)[1].tolist()
            waits = (entry.simulated_seconds or 0 for entry in round.clients if entry.phase == phase)
            expected[0] += max(waits, default=0)
            if np.isnan(work).any():
                self._unseen.add("timing")
        if not np.allclose(np.array(stored, np.float64), expected, rtol=1e-9, atol=1e-9):
            self._unseen.add("timing")
        elif len(stored) > 1:
            self._seen.add("timing")

    def _work(self, clock: Clock, entry: ClientRound, turn: _Observed) -> float:
        """What a turn was seen to do, in the clock's units, or NaN."""
        if entry.phase == "evaluate":
            samples = turn.exact.get("volume", entry.weight) if clock.scales_evaluation else 1
            return math.nan if samples is None else samples
        # What only the app knows is as it was in the recording, for which the clock assumed these.
        values = {
            scalar.field: scalar.default if scalar in self.plan.unrecorded else turn.exact.get(scalar.name, math.nan)
            for scalar in self.plan.values
        }
        cap = turn.cap if EPOCHS.name in turn.exact else None
        return float(capped_work(values, turn.exact.get("volume", math.nan), cap))

    def _failed(self, factors: Sequence[str], round: int, seen: str) -> str:
        """Strike `factors` off, and say why."""
        self._unseen.update(factors)
        which = f"factor {factors[0]}" if len(factors) == 1 else f"factors {', '.join(factors)}"
        return f"The {which} did not take effect: in round {round}, {seen}."

    def run_fields(self) -> dict[str, list[str]]:
        """The trace's `factors` and `unverified_factors`, as they stand."""
        applied = [factor for factor in self.plan.factors if factor in self._seen - self._unseen]
        return {"factors": applied, "unverified_factors": [name for name in self.plan.factors if name not in applied]}


def explain_unverified(plan: Plan, workload: Workload, factors: Sequence[str]) -> None:
    """Say, after a finished replay, why each of these factors could not be verified."""
    if not factors or not plan.rounds:
        return
    turns = ((turn, round) for round in range(1, plan.rounds + 1) for turn in plan.turns(round) if turn.status == "ok")
    if not any(plan.assignment(turn.client, round).samples("train") for turn, round in turns):
        log.warning("No client with samples got to train, so these are unverified: %s.", ", ".join(factors))
        return
    for factor in factors:
        if factor == EPOCHS.name and workload.decides_epochs(fewer=True):
            log.warning("The factor %s is unverified. %s", factor, OWN_EPOCHS)
            continue
        advice = UNTIMED if factor == "timing" else workload.advice(factor)
        if any(factor == scalar.name for scalar in plan.units):
            advice = "That takes clients with different values in one round, each of which shows or declares its own."
        log.warning("The factor %s is unverified: it could not be observed in full. %s", factor, advice)


def as_planned(plan: Plan, round: Round, phase: Phase) -> bool:
    """Whether the plan's clients took part in this phase of a finished round, and ended as it says."""
    planned, found = _statuses(plan, round, phase)
    return found == planned


def _statuses(plan: Plan, round: Round, phase: Phase) -> tuple[dict[str, Status], dict[str, Status]]:
    planned = {plan.ids[turn.client]: turn.status for turn in plan.turns(round.round, phase) or ()}
    found = {entry.id: entry.status for entry in round.clients if entry.phase == phase}
    if planned and not plan.schedule.imposed:
        planned = {name: planned[name] for name in found}
    return planned, found


def _may_agree(factor: str, found: Any, wanted: Any, volume: int, *, partial: bool) -> bool:
    """Whether the plan could have led to a value that is inexact, or `partial` as with `drop_last`."""
    if factor in _SCALARS:
        return _SCALARS[factor].agrees(found, wanted, volume)
    if factor == "labels":
        return partial and all(count <= wanted.get(label, 0) for label, count in found.items())
    return partial and found <= wanted


def _worded(factor: str, value: Any) -> str:
    if factor == "labels":
        return "the label counts " + listed([f"{label}: {count:,}" for label, count in sorted(value.items())], 10)
    return f"{value:,} samples" if factor == "volume" else _SCALARS[factor].phrase.format(value)


class TurnSchedule:
    """It `holds` for as long as each client keeps its multiple, and has that of a common value in its n-th turn."""

    def __init__(self, scalar: Scalar) -> None:
        self.holds = True
        self._scalar = scalar
        self._turns: Counter[str] = Counter()
        self._multiples: dict[str, float] = {}
        self._units: dict[int, float] = {}

    def add(self, client: str, found: float, multiple: float) -> None:
        """Take in a client's next turn."""
        self._turns[client] += 1
        self.holds &= self._multiples.setdefault(client, multiple) == multiple
        if multiple:
            unit = self._units.setdefault(self._turns[client], found / multiple)
            self.holds &= self._scalar.agrees(found, unit * multiple, 0)
        elif found:
            self.holds = False
