"""What the clients really did, as the recorder saw it, against what the plan asked of them."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from tracekit.errors import ReplayError
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment
from tracekit.schema import Profile, Round
from tracekit.wording import listed
from tracekit_flower.replaying.workload import Workload

log = logging.getLogger("tracekit")
_FIELDS = {"batch-size": "batch_size", "epochs": "epochs", "volume": "volume", "labels": "label_counts"}
_EXACT = (None, "declared", "inferred")


class Verification:
    """A factor counts as applied only if it was seen to hold for every client that trained.

    `insisted` are factors that are off, but whose common value the user chose, so that it must hold as well.
    """

    def __init__(self, plan: Plan, workload: Workload, insisted: Collection[str] = ()) -> None:
        self.plan, self.workload = plan, workload
        self._required = {*plan.factors, *insisted}
        self._labels = {name: label for label, name in plan.label_map.items()}
        self._reported = workload.label_names(plan)
        # Under secure aggregation a client answers several times a round, and trains only once.
        self._confirmed: dict[tuple[int, str], set[str]] = {}
        self._seen: set[str] = set()
        self._unseen: set[str] = set()
        self._noted: set[str] = set()

    def compare(self, assignment: Assignment, profile: Profile | None) -> str | None:
        """Take in one reply to a training message, and say what is wrong with it, if anything."""
        confirmed = self._confirmed.setdefault((assignment.round, assignment.id), set())
        if profile is None:
            return None
        counts = {self._labels[name]: count for name, (_, count) in assignment.train.items() if count}
        planned: tuple[Any, ...] = (assignment.batch_size, assignment.epochs, sum(counts.values()), counts)
        problems = []
        for (factor, field), wanted in zip(_FIELDS.items(), planned, strict=True):
            found, origin = getattr(profile, field), profile.origins.get(field)
            if found is None or origin not in (*_EXACT, "partial"):
                continue
            if isinstance(found, dict):
                found = {self._reported.get(label, label): count for label, count in found.items() if count}
            if origin in _EXACT and found == wanted:
                confirmed.add(factor)
            elif origin in _EXACT or not _could_be_part(factor, found, wanted):
                seen = (
                    f"client {assignment.id} had {_worded(factor, found)}, and the plan has {_worded(factor, wanted)}"
                )
                if factor in self._required:
                    self._unseen.add(factor)
                    problems.append(
                        f"The factor {factor} did not take effect: in round {assignment.round}, {seen}.\n"
                        + self.workload.advice(factor)
                    )
                elif factor not in self._noted:
                    self._noted.add(factor)
                    log.warning("The factor %s is off, and the app goes its own way there: %s.", factor, seen)
        return "\n".join(problems) or None

    def close(self, round: Round) -> None:
        """Take in a finished round, whose participants must be the planned ones."""
        for key in [key for key in self._confirmed if key[0] <= round.round]:
            confirmed = self._confirmed.pop(key)
            self._seen |= confirmed
            self._unseen |= _FIELDS.keys() - confirmed
        if not round.round:
            return
        planned = {self.plan.ids[turn.client]: turn.status for turn in self.plan.turns(round.round)}
        found = {entry.id: entry.status for entry in round.clients if entry.phase == "train"}
        if found != planned:
            self._unseen.add("participation")
            wanted, asked = (listed(list(ids), 6) or "nobody" for ids in (planned, found))
            raise ReplayError(
                f"The factor participation did not take effect: in round {round.round} the plan has "
                f"{wanted} train, but the server asked {asked}. "
                "It must send a training message to every client that it samples, once a round."
            )
        self._seen |= {"participation", "timing"}

    def run_fields(self) -> dict[str, list[str]]:
        """The trace's `factors` and `unverified_factors`, as they stand."""
        applied = [factor for factor in self.plan.factors if factor in self._seen - self._unseen]
        return {"factors": applied, "unverified_factors": [name for name in self.plan.factors if name not in applied]}


def _could_be_part(factor: str, found: Any, wanted: Any) -> bool:
    """Whether a value that was seen only in part, as with `drop_last`, agrees with the planned one."""
    if factor == "labels":
        return all(count <= wanted.get(label, 0) for label, count in found.items())
    return bool(found <= wanted if factor == "volume" else found == wanted)


def _worded(factor: str, value: int | Mapping[str, int]) -> str:
    if isinstance(value, Mapping):
        return "the label counts " + listed([f"{label}: {count:,}" for label, count in sorted(value.items())], 10)
    return {"batch-size": "batch size {:,}", "epochs": "{:,} as its epochs", "volume": "{:,} samples"}[factor].format(
        value
    )
