"""How to connect each factor to an app on which it had no effect."""

from collections.abc import Mapping

from tracekit.planning.factors import BATCH_SIZE, Scalar
from tracekit.wording import listed
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.data import AppData
from tracekit_flower.replays.app.keys import keys_of

_DECLARE = "If the app's framework does not show it, also tell the recorder what was used: `declare({})`."


def advise(factor: str, configs: Configs, data: AppData, causes: Mapping[str, str] | None = None) -> str:
    """How to connect a factor to an app on which it had no effect. `causes` are those that a trial has shown."""
    leave = f"Or leave it out with --except {factor}."
    if causes and factor in causes and all(factor != scalar.name for scalar in configs.kept):
        return f"{causes[factor]} {leave}"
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
            "each time, on all of the same arrays, or on `x[work.eval_indices]`, where "
            "`work = assignment(context, eval_labels=y)`."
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
    if data.arrays.phases:
        return (
            "The app's arrays were given the planned samples. It must train on all of them, with the same labels in "
            "each call. Only scikit-learn, Keras and XGBoost are seen to do so; with another framework, add "
            f"`declare(labels=...)` to the training code. {leave}"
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
    """What can be said of a scalar factor without having seen where the app takes its value from."""
    if scalar.relative and scalar in configs.kept:
        return f"The app gives its clients different {scalar.plural} by itself, so the replay left them as they are."
    keys = configs.keys[scalar]
    found = [keys.named] if keys.named else list(keys.chosen)
    text = f"The replay set {found[0]!r}." if found else f"The run config has no key such as {keys.standard!r}."
    unset = [key for key in keys_of(scalar).candidates(configs.defaults) if key not in found]
    if unset and scalar.has_flags:
        text += f" It did not set {listed(unset, 5)}: try --{scalar.name}-key {unset[0]}."
    if data.marks:
        return f"{text} The app's {scalar.noun} must show in its optimizer's steps."
    return f"{text} {_DECLARE.format(f'{scalar.field}=...')}"
