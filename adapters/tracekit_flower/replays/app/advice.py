"""How to connect each factor to an app on which it had no effect."""

from tracekit.wording import listed
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.keys import BATCH_SIZE, EPOCHS
from tracekit_flower.replays.app.survey import Survey

_DECLARE = "Without a PyTorch DataLoader, also tell the recorder what was used: `declare({})`."


def advise(factor: str, configs: Configs, survey: Survey) -> str:
    leave = f"Or leave it out with --except {factor}."
    if factor == "steering":
        return "" if survey.stocks else f"The app's data cannot be steered: {survey.problem}."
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
    if factor == "batch-size" and "train" in survey.marks:
        return (
            "The app's DataLoader was given the planned batch size, but its batches were changed afterwards or not "
            f"seen. Opacus, for one, evens them out and then draws each at random. {leave}"
        )
    if factor in ("batch-size", "epochs"):
        keys, name = configs.epochs if factor == "epochs" else configs.batch_size, factor.replace("-", "_")
        found = [keys.named] if keys.named else list(keys.chosen)
        known = f"The replay set {found[0]!r}, but the app" if found else "The app"
        usual = EPOCHS if factor == "epochs" else BATCH_SIZE
        left = [key for key in usual.candidates(configs.defaults) if key not in found]
        doubt = f"The replay did not set {listed(left, 5)}: try --{factor}-key {left[0]}. " if left else ""
        return (
            f"{known} must read the value from its run config, as `context.run_config[{[*found, keys.standard][0]!r}]` "
            f"with that key in pyproject.toml (name another key with --{factor}-key), or as "
            f"`assignment(context).{name}`. {doubt}"
            f"{'' if survey.marks else _DECLARE.format(f'{name}=...') + ' '}{leave}"
        )
    if factor not in ("volume", "labels", "volume,labels"):
        return f"The app's server must send its messages through the Grid that it is given. {leave}"
    if not survey.stocks:
        return (
            f"{advise('steering', configs, survey)} Choose the samples in the app with "
            "`work = assignment(context, labels=y)` and `x[work.indices], y[work.indices]`. "
            f"{_DECLARE.format('labels=y[work.indices]')} {leave}"
        )
    if "train" not in survey.marks:
        return (
            "The app must train on exactly the samples that it is given, and split them no further. "
            f"{_DECLARE.format('labels=...')} {leave}"
        )
    return (
        "The app's DataLoader was given the planned samples. The app must train on all of them (drop_last, a cap on "
        f"steps and Opacus skip some), with the labels that the loader yields, and `declare` no others. {leave}"
    )
