"""What `--vary KEY=A,B,...` asks for."""

import re
from dataclasses import dataclass

from tracekit.errors import TracekitError


@dataclass(frozen=True)
class Variation:
    """A setting, and the values to compare, as they were typed."""

    key: str
    values: tuple[str, ...]


def parse_variation(text: str) -> Variation:
    """Read `KEY=A,B`. A value with a comma in it is quoted, except for a strategy's further options.

    >>> parse_variation("strategy=fedavg,fedadam:eta=0.1,tau=0.01").values
    ('fedavg', 'fedadam:eta=0.1,tau=0.01')
    """
    key, _, rest = (part.strip() for part in text.partition("="))
    values: list[str] = []
    for part in filter(None, map(str.strip, re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", rest))):
        if key == "strategy" and values and "=" in part and ":" not in part:
            values[-1] += f",{part}"
        else:
            values.append(part)
    if not key or len(values) < 2:
        raise TracekitError(
            f"--vary needs a key and at least two values, as in strategy=fedavg,fedprox:mu=0.01, not {text!r}."
        )
    if len(set(values)) < len(values):
        raise TracekitError(f"--vary {text} has the same value twice. Give each once.")
    return Variation(key, tuple(values))
