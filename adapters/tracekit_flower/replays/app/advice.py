"""How to connect each factor to an app on which it had no effect."""

from tracekit.planning.factors import BATCH_SIZE, Scalar
from tracekit.wording import listed
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.data import AppData
from tracekit_flower.replays.app.keys import keys_of

_DECLARE = "Without a PyTorch DataLoader, also tell the recorder what was used: `declare({})`."


def advise(factor: str, configs: Configs, data: AppData) -> str:
    """How to connect a factor to an app on which it had no effect."""
    leave = f"Or leave it out with --except {factor}."
    if factor == "steering":
        return "" if data.sets else f"The app's data cannot be steered: {data.problem}."
    if factor == "steps":
        return (
            "The app must train with the batch size, epochs and samples that it declares. If it takes one step for "
            "several batches, say so with `declare(accumulation=...)`."
        )
    if factor == "evaluation":
        return (
            "The app must evaluate on the samples that it is given: on all of one DataLoader, made in the same way "
            "each time, or on `x[work.eval_indices]`, where `work = assignment(context, eval_labels=y)`."
        )
    if factor == BATCH_SIZE.name and "train" in data.marks:
        return (
            "The app's DataLoader was given the planned batch size, but its batches were changed afterwards or not "
            f"seen. Opacus, for one, evens them out and then draws each at random. {leave}"
        )
    for scalar in configs.keys:
        if factor == scalar.name:
            return f"{_on_keys(scalar, configs, data)} {leave}"
    if factor not in ("volume", "labels", "volume,labels"):
        return f"The app's server must send its messages through the Grid that it is given. {leave}"
    if not data.sets:
        return (
            f"{advise('steering', configs, data)} Choose the samples in the app with "
            "`work = assignment(context, labels=y)` and `x[work.indices], y[work.indices]`. "
            f"{_DECLARE.format('labels=y[work.indices]')} {leave}"
        )
    if "train" not in data.marks:
        return (
            "The app must train on exactly the samples that it is given, and split them no further. "
            f"{_DECLARE.format('labels=...')} {leave}"
        )
    return (
        "The app's DataLoader was given the planned samples. The app must train on all of them (drop_last, a cap on "
        f"steps and Opacus skip some), with the labels that the loader yields, and `declare` no others. {leave}"
    )


def _on_keys(scalar: Scalar, configs: Configs, data: AppData) -> str:
    """How an app comes by its value of a scalar factor."""
    if scalar.relative and scalar in configs.kept:
        return f"The app gives its clients different {scalar.plural} by itself, so the replay left them as they are."
    keys = configs.keys[scalar]
    found = [keys.named] if keys.named else list(keys.chosen)
    subject = f"The replay set {found[0]!r}, but the app" if found else "The app"
    lookup = f"context.run_config[{[*found, keys.standard][0]!r}]"
    text = f"{subject} must read the value from its run config, as `{lookup}` with that key in pyproject.toml"
    if not scalar.has_flags:
        return f"{text}."
    text += f" (name another key with --{scalar.name}-key), or as `assignment(context).{scalar.field}`."
    unset = [key for key in keys_of(scalar).candidates(configs.defaults) if key not in found]
    if unset:
        text += f" The replay did not set {listed(unset, 5)}: try --{scalar.name}-key {unset[0]}."
    return text if data.marks else f"{text} {_DECLARE.format(f'{scalar.field}=...')}"
