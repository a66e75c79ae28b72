"""Whether an app's data can give what a plan asks for."""

import logging

from tracekit.errors import ReplayError
from tracekit.planning import Plan
from tracekit.planning.limits import check_size
from tracekit.planning.rounding import row_sums
from tracekit.wording import counted
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.survey import Survey, place

log = logging.getLogger("tracekit")
_MOST_COPIES, _MOST_LAPS = 1_000_000, 10


def check_supplies(survey: Survey, configs: Configs, plan: Plan) -> None:
    """Refuse or note the shortages that the plan could not see in the totals by class."""
    plan.check_runnable()
    if survey.stocks:
        _check_copies(survey, plan)
    if not survey.stocks:
        if {"volume", "labels"} & set(plan.factors):
            log.warning("The app's data is left as the app loads it: %s.", survey.problem)
    elif not survey.labelled():
        _check_unlabelled(survey, plan)
    elif len(survey.distinct()) > 1:
        _check_places(survey, configs, plan)


def _check_copies(survey: Survey, plan: Plan) -> None:
    """An app holds each of a client's samples in memory, however often it is the same one."""
    there = max(stocks["train"].size for stocks in survey.distinct())
    held = max(row_sums(shares.counts).max() for shares in (plan.train, plan.evaluate))
    what = f"The app has {counted(there, 'sample')}, of which one client would hold {{}} copies"
    check_size(what, held, max(_MOST_COPIES, _MOST_LAPS * there), "Lower --scale, or give the app more data.")


def _check_unlabelled(survey: Survey, plan: Plan) -> None:
    if "labels" in plan.factors:
        raise ReplayError(
            f"The factor labels cannot be applied: {survey.problem or 'the labels of the app are not classes'}. "
            "If a batch has class labels, name their key or position with --node-config tracekit-label-key=KEY. "
            "Or leave the factor out with --except labels."
        )
    needed, there = sum(plan.class_totals()[0].values()), sum(len(it["train"].rows) for it in survey.distinct())
    if needed > there:
        log.warning("The clients need %s and the app has %s, so some are used again.", counted(needed, "sample"), there)


def _check_places(survey: Survey, configs: Configs, plan: Plan) -> None:
    """Clients that read different files can each draw only from their own."""
    names, repeated = survey.names(), 0
    for client, name in enumerate(plan.ids):
        stock = survey.stocks[place(configs.additions(client))]["train"]
        there = {names[label]: count for label, count in stock.counts().items()}
        for label, (_, needed) in plan.assignment(client, 1).train.items():
            if needed and not there.get(label):
                raise ReplayError(
                    f"Client {name!r} is to train on {counted(needed, 'sample')} of class {label!r}, but the data that "
                    "its node config names has none. Give it other data, or give all clients the same."
                )
            repeated += max(needed - there.get(label, 0), 0)
    if repeated:
        log.warning(
            "Clients whose own data is too small use %s again. --scale shrinks every client.",
            counted(repeated, "sample"),
        )
