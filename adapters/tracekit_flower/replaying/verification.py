"""What the clients really did, as the recorder saw it, against what the plan asked of them."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tracekit.errors import ReplayError
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment
from tracekit.schema import Phase, Profile, Round, Status
from tracekit.wording import listed
from tracekit_flower.replaying.workload import Workload

log = logging.getLogger("tracekit")
_FIELDS: dict[Phase, dict[str, str]] = {
    "train": {"batch-size": "batch_size", "epochs": "epochs", "volume": "volume", "labels": "label_counts"},
    "evaluate": {"volume": "eval_volume", "labels": "eval_label_counts"},
}
_EXACT = (None, "declared", "inferred")


class Verification:
    """A factor counts as applied only if it was seen to hold for every client that trained, and nobody was seen
    to evaluate on other samples than the planned ones.

    `insisted` are factors that are off, but whose common value the user chose, so that it must hold as well.
    `kept` are those that are left to the app.
    """

    def __init__(self, plan: Plan, workload: Workload, insisted: Collection[str], kept: Collection[str]) -> None:
        self.plan, self.workload, self._kept = plan, workload, kept
        self._required = {*plan.factors, *insisted}
        self._labels = {name: label for label, name in plan.label_map.items()}
        self._reported = workload.label_names(plan)
        # Under secure aggregation a client answers several times a round, and trains only once.
        self._confirmed: dict[tuple[int, str], set[str]] = {}
        self._seen: set[str] = set()
        self._unseen: set[str] = set()
        self._noted: set[str] = set()

    def compare(self, assignment: Assignment, phase: Phase, profile: Profile | None) -> str | None:
        """Take in one reply, and say what is wrong with it, if anything."""
        trains = phase == "train"
        confirmed = self._confirmed.setdefault((assignment.round, assignment.id), set()) if trains else set()
        if profile is None:
            return None
        counts = {self._labels[name]: count for name, (_, count) in getattr(assignment, phase).items() if count}
        values: tuple[Any, ...] = (assignment.batch_size, assignment.epochs, sum(counts.values()), counts)
        planned, problems = dict(zip(_FIELDS["train"], values, strict=True)), []
        for factor, field in _FIELDS[phase].items():
            found, origin, wanted = getattr(profile, field), profile.origins.get(field), planned[factor]
            # A partial evaluation may be that of another loader altogether.
            if found is None or factor in self._kept or not (origin in _EXACT or (trains and origin == "partial")):
                continue
            if isinstance(found, dict):
                found = {self._reported.get(label, label): count for label, count in found.items() if count}
            if origin in _EXACT and found == wanted:
                confirmed.add(factor)
            elif not _may_agree(factor, found, wanted, planned["volume"], partial=origin == "partial"):
                did = "had" if trains else "evaluated on"
                seen = (
                    f"client {assignment.id} {did} {_worded(factor, found)}, and the plan has {_worded(factor, wanted)}"
                )
                if factor in self._required:
                    self._unseen.add(factor)
                    problems.append(f"The factor {factor} did not take effect: in round {assignment.round}, {seen}.")
                    problems.append(self.workload.advice(factor if trains else "evaluation"))
                else:
                    self.note(factor, f"The factor {factor} is off, and the app goes its own way there: {seen}.")
        return "\n".join(reversed(dict.fromkeys(reversed(problems)))) or None

    def note(self, topic: str, text: str) -> None:
        """Tell the user, once a topic."""
        if topic not in self._noted:
            self._noted.add(topic)
            log.warning("%s", text)

    def close(self, round: Round) -> None:
        """Take in a finished round, whose participants must be the planned ones."""
        for key in [key for key in self._confirmed if key[0] <= round.round]:
            confirmed = self._confirmed.pop(key)
            self._seen |= confirmed
            self._unseen |= _FIELDS["train"].keys() - confirmed
        if not round.round:
            return
        planned, found = _statuses(self.plan, round, "train")
        if found != planned:
            self._unseen.add("participation")
            wanted, asked = (listed(list(ids), 6) or "nobody" for ids in (planned, found))
            raise ReplayError(
                f"The factor participation did not take effect: in round {round.round} the plan has "
                f"{wanted} train, but the server asked {asked}. "
                "It must send a training message to every client that it samples, once a round."
            )
        if self.plan.turns(round.round, "evaluate") and not as_planned(self.plan, round, "evaluate"):
            self.note(
                "evaluate",
                f"The app did not evaluate on its clients in round {round.round}, where the trace does. Such turns are "
                "left out of the replay, and of its clock.",
            )
        self._seen |= {"participation", "timing"}

    def run_fields(self) -> dict[str, list[str]]:
        """The trace's `factors` and `unverified_factors`, as they stand."""
        applied = [factor for factor in self.plan.factors if factor in self._seen - self._unseen]
        return {"factors": applied, "unverified_factors": [name for name in self.plan.factors if name not in applied]}


def explain_unverified(plan: Plan, workload: Workload, factors: Sequence[str]) -> None:
    """Say, after a finished replay, why each of these factors could not be verified."""
    if not factors or not plan.rounds:
        return
    turns = ((turn, round) for round in range(1, plan.rounds + 1) for turn in plan.turns(round) if turn.status == "ok")
    if not any(count for turn, round in turns for _, count in plan.assignment(turn.client, round).train.values()):
        log.warning("No client with samples got to train, so these are unverified: %s.", ", ".join(factors))
        return
    for factor in factors:
        advice = workload.advice(factor)
        log.warning("The factor %s is unverified: it could not be observed in full. %s", factor, advice)


def as_planned(plan: Plan, round: Round, phase: Phase) -> bool:
    """Whether the plan's clients took part in this phase of a finished round, and ended as it says."""
    planned, found = _statuses(plan, round, phase)
    return found == planned


def _statuses(plan: Plan, round: Round, phase: Phase) -> tuple[dict[str, Status], dict[str, Status]]:
    planned = {plan.ids[turn.client]: turn.status for turn in plan.turns(round.round, phase) or ()}
    return planned, {entry.id: entry.status for entry in round.clients if entry.phase == phase}


def _may_agree(factor: str, found: Any, wanted: Any, volume: int, *, partial: bool) -> bool:
    """Whether the plan could have led to a value that is inexact, or `partial` as with `drop_last`."""
    if factor == "batch-size":  # Opacus keeps the number of batches, and evens out their expected size.
        batches = {max(whole(volume / wanted), 1) for whole in (math.floor, math.ceil)}
        return any(abs(found - volume / count) <= 0.5 for count in batches)
    if not partial:
        return False
    if factor == "labels":
        return all(count <= wanted.get(label, 0) for label, count in found.items())
    return bool(found <= wanted if factor == "volume" else found == wanted)


def _worded(factor: str, value: int | Mapping[str, int]) -> str:
    if isinstance(value, Mapping):
        return "the label counts " + listed([f"{label}: {count:,}" for label, count in sorted(value.items())], 10)
    return {"batch-size": "batch size {:,}", "epochs": "{:,} as its epochs", "volume": "{:,} samples"}[factor].format(
        value
    )
