"""Why an app was not seen to follow a factor, going by what it looked at and what it did in a trial."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tracekit.planning.factors import Scalar
from tracekit_flower.replays.app.keys import Keys
from tracekit_flower.replays.app.trial.reads import ALL, ARGUMENT, FILE, RUN_CONFIG, Read
from tracekit_flower.replays.app.trial.verdicts import TrialTurn

_NO_SETTINGS = ("partition-id", "num-partitions", "tracekit-id", "server-round")
_MOST_SUSPECTS = 4


@dataclass(frozen=True)
class Evidence:
    """What a trial saw of one scalar factor."""

    scalar: Scalar
    turns: Sequence[TrialTurn]
    server_reads: Sequence[Read]
    obeyed: Read | None
    """A key that the replay does not set, and whose value the app follows."""

    def reads(self, keys: Keys) -> list[Read | None]:
        """For each turn, the app's look at a key that the replay set, or else at a whole config that has one."""
        return [_first_look(turn.lookups.reads, turn, keys) for turn in self.turns]

    def key_in(self, source: str, keys: Keys) -> str:
        """The key that the replay set in that config."""
        return dict(reversed(_set_keys(self.turns[-1], keys)))[source]


def _set_keys(turn: TrialTurn, keys: Keys) -> list[tuple[str, str]]:
    """The sources and keys that the replay set."""
    return [(source, key) for source, config in turn.lookups.given.items() for key in _among(keys, config)]


def _among(keys: Keys, config: dict[str, object]) -> list[str]:
    """A key's value may have been replaced by one that another key has too, so the chosen ones count anyway."""
    return keys.among(config) or ([] if keys.named else [key for key in keys.chosen if key in config])


def _first_look(reads: Sequence[Read], turn: TrialTurn, keys: Keys) -> Read | None:
    looks = [(read, key) for source, key in _set_keys(turn, keys) for read in reads if read.source == source]
    direct = [read for read, key in looks if read.key == key]
    return next(iter(direct + [read for read, _ in looks if read.key == ALL]), None)


def suspects(scalar: Scalar, turn: TrialTurn, keys: Keys) -> list[Read]:
    """The keys that the replay did not set, that the app may have read, and that hold the value it trained with."""
    found, set_keys, reads = turn.found(scalar), _set_keys(turn, keys), []
    for read in turn.lookups.reads if found else ():
        for key, value in turn.lookups.given.get(read.source, {}).items():
            is_other = (read.source, key) not in set_keys and key not in _NO_SETTINGS
            if is_other and read.key in (key, ALL) and str(value) in (str(found), str(float(found))):
                reads.append(read._replace(key=key))
    by_key = {read.key: read for read in reversed(reads)}
    return sorted(by_key.values(), key=lambda read: not _is_about(scalar, read.key))[:_MOST_SUSPECTS]


def _is_about(scalar: Scalar, text: str) -> bool:
    words = re.findall(r"\w+", re.sub("[-_]", "", text.lower()))
    return any(re.search(scalar.keys.noun, word) for word in words)


def named(read: Read) -> str:
    """As in "run config key local-epochs"."""
    return f"the whole {read.source}" if read.key == ALL else f"{read.source} key {read.key}"


def cause(evidence: Evidence, keys: Keys, folder: Path) -> str:
    """Where the app in `folder` takes the value from, what it does with it, and what to change."""
    scalar, last, reads = evidence.scalar, evidence.turns[-1], evidence.reads(keys)
    set_keys = _set_keys(last, keys)
    source, key = set_keys[0] if set_keys else (RUN_CONFIG, keys.standard)
    if obeyed := evidence.obeyed:
        text = f"The app takes its {scalar.noun} from {named(obeyed)} ({obeyed.line}), which the replay does not set."
        fix = f"Add --{scalar.name}-key {obeyed.key}." if scalar.has_flags else f"Rename that key to {keys.standard}."
        return f"{text} {fix}"
    did = _what_it_did(evidence)
    if read := reads[-1]:
        if read.key != ALL:
            return f"The app reads {named(read)} ({read.line}), and then {did}. Have it train with the value as it is."
        return (
            f"The app copies its {read.source} ({read.line}), in which the replay had set "
            f"{evidence.key_in(read.source, keys)}, and then {did}. "
            "Have it train with that value as it is."
        )
    if read := _first_look(last.lookups.earlier, last, keys):
        return (
            f"The app reads {named(read)} ({read.line}) only once a process, and then {did}. One process plays many "
            "clients, so it must not keep the value from one message to the next."
        )
    lookup = f"`context.run_config[{key!r}]`" if source == RUN_CONFIG else f"{source} key {key}"
    addition = "" if set_keys else ", with that key in pyproject.toml"
    fix = f"Have the client take it from {lookup} in each turn{addition}."
    if scalar.has_flags:
        fix += f" (--{scalar.name}-key names another key.)"
    if elsewhere := _other_source(scalar, [*last.lookups.earlier, *last.lookups.reads], folder):
        return f"The app {did}. It {elsewhere}, where the replay cannot set the value. {fix}"
    if read := next((read for read in evidence.server_reads if read.key == key), None):
        return f"Only the app's server reads {key} ({read.line}), once for all clients, and the client {did}. {fix}"
    if not set_keys:
        return f"The app {did}, and the replay found no config key for its {scalar.noun}. {fix}"
    return f"The replay set {source} key {key}, but the client does not look it up, and {did}. {fix}"


def why_unseen(evidence: Evidence, keys: Keys) -> str:
    """Why the value that the app trained with could not be told, or nothing if the turns do not show why."""
    scalar, turn, read = evidence.scalar, evidence.turns[-1], evidence.reads(keys)[-1]
    reads = f"reads {named(read)} ({read.line}), but " if read and read.key != ALL else ""
    if turn.found(scalar) is None:
        return (
            f"The app {reads}trains in a way that does not show its {scalar.noun}. "
            f"Tell the recorder what it uses, with `declare({scalar.field}=...)`."
        )
    if any(each.profile().origins.get(scalar.field) == "partial" for each in evidence.turns):
        return f"The app {reads}ends its training in the middle of a pass, or trains on more than one data set."
    return ""


def why_labels_unseen(turns: Sequence[TrialTurn]) -> str:
    """Why the labels of an app that had the assigned number of samples could not be counted in full, if that shows."""
    for turn in turns:
        profile, volume = turn.profile(), turn.assignment.samples("train")
        if profile.volume != volume:
            return ""
        if profile.label_counts is None:
            return (
                "The app has the planned number of samples, but nothing shows which labels its loss uses. Name their "
                "key with --node-config tracekit-label-key=KEY, or pass them to `declare(labels=...)`."
            )
        used = sum(profile.label_counts.values())
        if used < volume:
            is_dropped = volume - used <= volume % (profile.batch_size or volume)
            why = "as with drop_last" if is_dropped else "as with a limit on its steps, or with random batches"
            return f"The app is given the planned samples, but in a trial turn it trained on {used} of {volume}, {why}."
    return ""


def _other_source(scalar: Scalar, reads: Sequence[Read], folder: Path) -> str | None:
    """A parser or a file that the app used, and that has such a setting."""
    for read in reads:
        if read.source == ARGUMENT and _is_about(scalar, read.key):
            return f"has {read.key} from argparse ({read.line})"
        file = folder / read.key
        if read.source == FILE and file.is_file() and _is_about(scalar, file.read_text("utf-8", "replace")):
            return f"opens {read.key} by itself ({read.line})"
    return None


def _what_it_did(evidence: Evidence) -> str:
    """How the values that the app trained with relate to those that it was given."""
    scalar = evidence.scalar
    pairs = sorted({(turn.assignment.values[scalar.field], turn.found(scalar) or 0) for turn in evidence.turns})
    given, found = zip(*pairs, strict=True)
    if len(set(found)) == 1:
        return f"has {scalar.phrase.format(found[0])} for every client"
    cases = ", ".join(f"{had:g} for {wanted:g}" for wanted, had in pairs)
    if scalar.relative:
        return f"has {scalar.plural} out of proportion to the planned multiples ({cases})"
    times, more = found[0] / given[0], found[0] - given[0]
    if all(math.isclose(had, wanted * times) for wanted, had in pairs):
        how = {2: "twice", 0.5: "half"}.get(times, f"{times:g} times")
        return f"has {how} the planned {scalar.noun} ({cases})"
    if all(had == min(wanted, max(found)) for wanted, had in pairs):
        return f"caps its {scalar.noun} at {max(found)} ({cases})"
    if all(had == max(wanted, min(found)) for wanted, had in pairs):
        return f"raises its {scalar.noun} to at least {min(found)} ({cases})"
    if all(had == wanted + more for wanted, had in pairs):
        return f"has {abs(more)} {'more' if more > 0 else 'fewer'} than planned ({cases})"
    if all(had <= wanted for wanted, had in pairs):
        return f"has fewer than planned ({cases})"
    return f"has other {scalar.plural} than planned ({cases})"
