"""Finding a setting of differential privacy in a config or a message. Both halves of the recorder use this."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from flwr.app import ArrayRecord

# These patterns are matched against a name's words, in lower case with single spaces between them.
_NOISE = r"(laplac(e|ian)|gauss(ian)?|skellam)"
_METHOD = (
    r"\b(use|enable|with|local|central)?(l|c|r|zc|g)?dp(sgd|adam|ftrl|fed\w*)?\b(?! (size|degree|rank|world|shard))"
    r"|\bdiff(erential(ly)?)? ?priv|\bopacus"
    rf"|({_NOISE}|exponential|geometric) ?mech|\brandomi[sz]ed response"
)
_CERTAIN = re.compile(
    rf"{_METHOD}|privacy|\baccountant|noise ?mult|\btarget ?(eps|delta)|\bdp(eps|noise|sigma|delta|clip)"
    r"|\bl2 norm clip|\bper (sample|example) .*(clip|norm)|(?<!grad )(?<!gradient )\bclipping norm"
    r"|\bprivate( training| mode)?$"
)
# Other fields use these words too. Such a name counts unless another of its words, or its value, rules it out.
_DOUBTFUL = {
    "epsilon": re.compile(r"\beps\b|epsilon|ε"),
    "delta": re.compile(r"(^|config )delta$"),
    "noise": re.compile(
        r"\bnois(e|y|ing)|\bsigmas?\b|\N{GREEK SMALL LETTER SIGMA}"
        rf"|{_NOISE} (scale|std\w*|var\w*|b$)|\b(use|add) {_NOISE}$"
    ),
    "sensitivity": re.compile(r"(^|config |l1 |l2 )sensitivity$"),
}
_OTHER_USES = {
    "epsilon": re.compile(
        r"\b((fed)?adam\w*|adagrad|adadelta|yogi|rmsprop|bn|ln|(batch|layer|group|rms) ?norm|greedy|exploration|ppo"
        r"|adv|adversarial|pgd|fgsm|dbscan|sinkhorn|smooth\w*)\b"
    ),
    "noise": re.compile(r"\b(labels?|images?|pixels?|aug\w*|blur|kernel|diffusion|latent|dim|exploration|loss)\b"),
}
_WORD = re.compile(r"[A-Z]+\d*(?![a-z])|[A-Z]?[^\W\d_A-Z]+\d?")
_NAME = re.compile(r"[\w +-]{2,60}")
_OFF = ("", "false", "no", "off", "none", "null", "disabled")
_LARGEST_NUMERICAL_EPSILON = 1e-3
_MAX_JSON = 1 << 16


def dp_setting(settings: Mapping[Any, Any], table: str = "") -> str | None:
    """The name of the first key in `settings`, or in a table or record inside, that sets up differential privacy."""
    for key, value in settings.items():
        name = f"{table}{key}"
        if name.lower().startswith("tracekit") or isinstance(value, ArrayRecord):
            continue
        if isinstance(value, str) and value.startswith("{") and len(value) < _MAX_JSON:
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, Mapping):
            if found := dp_setting(value, f"{name}."):
                return found
        elif _is_on(_kind(name), value) or (isinstance(value, str) and _chooses_dp(name, value)):
            return name
    return None


def _chooses_dp(name: str, value: str) -> bool:
    return names_dp(value) or ("mechanism" in name.lower() and names_dp(f"{value} mechanism"))


def names_dp(text: str) -> bool:
    """Whether `text` is the name of a private method, such as "dp-sgd" or "DPFedAvg"."""
    return _NAME.fullmatch(text) is not None and re.search(_METHOD, _words(text)) is not None


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@lru_cache(maxsize=4096)
def _kind(name: str) -> str | None:
    """What a name may set: "certain", a key of `_DOUBTFUL`, or None."""
    words = _words(name)
    if _CERTAIN.search(words):
        return "certain"
    for kind, pattern in _DOUBTFUL.items():
        if pattern.search(words) and not (kind in _OTHER_USES and _OTHER_USES[kind].search(words)):
            return kind
    return None


def _is_on(kind: str | None, value: Any) -> bool:
    """Whether `value` switches a setting of this kind on."""
    if kind is None or value is None:
        return False
    if isinstance(value, list | tuple):
        return any(_is_on(kind, item) for item in value)
    if isinstance(value, str) and value.strip().lower() in _OFF:
        return False
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return kind != "delta"
    if kind == "epsilon":
        return number > _LARGEST_NUMERICAL_EPSILON
    return 0 < number < 0.1 if kind == "delta" else number != 0
