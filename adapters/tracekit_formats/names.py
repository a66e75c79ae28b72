"""What a column's title, a client's id or a label's name says by its words alone."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache

from tracekit.errors import TracekitError
from tracekit.labels import label_name

_HOLDERS = (
    "client|site|hospital|center|centre|user|node|partition|device|writer|silo|clinic|worker|participant|party"
    "|institution|collaborator|cliente|klient"
)
_TOTALS = "total|totals|totale|totaal|totaux|sum|summe|somme|suma|gesamt|gesamtergebnis|all|overall|subtotal"
_ROLES = {
    "client": rf"(?:{_HOLDERS})s?(?: ?(?:ids?|names?|no|nr|number|index|idx))?|cid",
    "id": "id|name|index|unnamed 0",
    "label": r"(?:label|class|target|category)(?: ?(?:id|name|index|idx))?|labels|classes|y",
    "round": r"(?:server |comm |communication |global )?(?:rounds?|rnd)(?: (?:id|no|number))?",
    "batch_size": r"(?:local |train )?(?:(?:mini ?)?batch(?: ?size)?|bs)(?: b)?",
    "epochs": r"(?:n |num |number of |no of )?(?:local ?)?epochs?(?: count| per round| e)?|local ep",
    "volume": rf"(?:grand |row )?(?:{_TOTALS})|amount|(?:data )?volume|size|count|n"
    r"|(?:n|num|number of|no of|total|train) ?(?:samples|examples|images|count)|samples|examples",
    "distinct_labels": r"distinct labels|data labels|(?:n|num|number of) (?:labels|classes)",
    "eval_volume": r"(?:eval|test|val) (?:volume|samples|size)",
    "learning_rate": "lr|learning rate",
    "optimizer": "optimi[sz]er",
    "accumulation": "accumulation",
}
_SPLITS = {"train": "train|training", "evaluate": "test|testing|val|valid|validation|eval|evaluation|dev|hold ?out"}
# Numbers alone cannot tell these from counts. A title is judged by its last word, so `speed limit` stays a label.
_AGE = r"(?:.* )?(?:ages?|alter|edad|eta|idade|leeftijd|возраст|年龄|年齢)(?: (?:at|in) .*| years?| yrs?)?"
_IDENTIFIER = (
    r"(?:.* )?(?:ids?|uid|uuid|nr|code)|(?:patient|subject|case|sample|image|record) ?(?:id|no|number)"
    r"|pa[tcz]iente?|subject|file|mrn"
)
_MEASURE = (
    r"(?:.* )?(?:year|date|dob|zip|postcode|plz|lat|lon|latitude|longitude|start|end|time|duration|seconds|speed"
    r"|latency|bandwidth|computation|compute|communication|memory|cores|weight|height|price|percent|pct)"
    r"|.+ (?:ms|sec|[kmg]b|[kmg]bps|[kmg]bit|[mg]hz|kg|cm|mm|km)|(?:mean|median|avg|average|pct|percent) .+"
)
_A_SAMPLE = r"(?:pa[tcz]ient|subje[ck]t|case|sample|image|img|file|scan|slide|record|person|mrn)\w{0,4}(?: .*)?"


def folded(title: str) -> str:
    """`title` without letter case, accents and punctuation.

    >>> folded("Hôpital_ID"), folded("batchSize")
    ('hopital id', 'batch size')
    """
    letters = "".join(char for char in unicodedata.normalize("NFKD", title) if not unicodedata.combining(char))
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", letters).casefold().strip()


@lru_cache(4096)
def role_of(title: str) -> str | None:
    """What a column with this title holds, if the title is a well-known one."""
    words = folded(title)
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, words)), None)


def is_total(name: str) -> bool:
    """Whether the name can hardly be anything but a total's.

    >>> [is_total(name) for name in ("All sites", "Total (n)", "Europe total", "All Saints")]
    [True, True, True, False]
    """
    plain = rf"(?:grand |column |sub )?(?:{_TOTALS})(?: general| (?:{_HOLDERS})s)?"
    return bool(re.fullmatch(rf"{plain}|(?:sub ?)?total .*|.* (?:sub)?total", folded(name)))


def mentions_total(name: str) -> bool:
    return bool(re.search(rf"\b(?:{_TOTALS}|pooled|combined|insgesamt)\b", folded(name)))


def is_private(title: str) -> bool:
    """Whether the column holds ages or identifiers.

    >>> [is_private(title) for title in ("Age (years)", "patientID", "age-related", "pyramid")]
    [True, True, False, False]
    """
    return is_age(title) or is_identifier(title)


def is_trait(title: str) -> bool:
    """Whether the column describes a client or a sample, as an age, an id or a measure does, and counts nothing."""
    return is_private(title) or is_measure(title)


def is_age(title: str) -> bool:
    return bool(re.fullmatch(_AGE, folded(re.sub(r"\(\D*\)", "", title))))


def is_identifier(title: str) -> bool:
    return bool(re.fullmatch(_IDENTIFIER, folded(title)))


def is_sample_title(title: str) -> bool:
    """Whether the title is such as `patient` or `image_name`."""
    return bool(re.fullmatch(_A_SAMPLE, folded(title)))


def are_client_names(names: Iterable[str]) -> bool:
    """Whether each name, other than a total's, says that it is a client's.

    >>> are_client_names(["site_A", "Oslo Hospital", "client7", "Total"]), are_client_names(["lymph node", "skin"])
    (True, False)
    """
    words = [re.split("[ 0-9]+", folded(name)) for name in names if not is_total(name)]
    return bool(words) and all("client" in map(role_of, each) for each in words)


def is_measure(title: str) -> bool:
    """Whether the title names something that is measured, or ends in a unit."""
    return any(re.fullmatch(_MEASURE, folded(text)) for text in (title, re.sub(r"\(.*\)", "", title)))


def is_size_title(title: str) -> bool:
    """Whether the title is that of a number of samples.

    >>> [is_size_title(title) for title in ("dataset_size", "No. of patients", "model_size")]
    [True, True, False]
    """
    before = r"(?:(?:n|nb|num|number|no|of|total|train|training|local|data|set|dataset|sample) )*"
    words = rf"{before}(?:size|samples|examples|images|patients|cases|records|rows|counts?|freq|frequency)(?: count)?"
    return bool(re.fullmatch(words, folded(title)))


def are_serial(names: Collection[str]) -> bool:
    """Whether these differ from each other only as the numbers or checksums of records do.

    >>> are_serial(["P001", "P002"]), are_serial(["a3f09c1d77e2", "0b9d41c6e5aa"]), are_serial(["Pixel 4", "iPad 9"])
    (True, True, False)
    """
    shapes = {re.sub(r"[0-9a-fA-F-]{12,}|[0-9]+", "000", name) for name in names}
    return len(shapes) == 1 and all(len(re.findall("[0-9]", name)) > 1 for name in names)


@lru_cache(4096)
def split_of(text: str) -> str | None:
    """`train` or `evaluate`, if this is the name of a split."""
    words = folded(text).removesuffix(" set")
    return next((split for split, pattern in _SPLITS.items() if re.fullmatch(pattern, words)), None)


def splits_in(text: str) -> set[str]:
    """The splits that the words of `text` name."""
    return {split for word in re.split("[ 0-9]+", folded(text)) if (split := split_of(word))}


def without_split(text: str) -> tuple[str, str]:
    """The word of `text` that names a split, if one does, and the rest as it was typed.

    >>> without_split("train_0"), without_split("Basal cell (test)"), without_split("testis")
    (('train', '0'), ('test', 'Basal cell'), ('', 'testis'))
    """
    for word in re.finditer("[A-Za-z]+", text):
        if split_of(word[0]):
            return word[0].lower(), (text[: word.start()] + text[word.end() :]).replace("()", "").strip(" _-.:/")
    return "", text


def in_series(name: str, names: Collection[str]) -> bool:
    """Whether `name` is one of a series among `names`, such as `class3` or `B`."""
    stem = without_digits(name)
    return sum(without_digits(other) == stem for other in names) > 1 or all(len(other) == 1 for other in names)


def without_digits(name: str) -> str:
    return re.sub("[0-9]+", "", name)


def is_statistic(name: str) -> bool:
    return folded(name) in ("mean", "average", "avg", "median", "std", "min", "max")


def label_in(cell: str) -> str:
    """The name of the label in a table's cell, where a whole number may have a decimal comma.

    >>> label_in("3,0"), label_in("007"), label_in("1.5")
    ('3', '007', '1.5')
    """
    return label_name(re.sub(r"^(-?(?:0|[1-9][0-9]*)),(?=0+\Z)", r"\1.", cell))


def natural(name: str) -> tuple[str, int, str]:
    """A sorting key under which 2 comes before 10, and class2 before class10."""
    stem = name.rstrip("0123456789")
    return stem, len(name), name


def refuse_case_twins(what: str, names: Iterable[str]) -> None:
    """Refuse `Cat` beside `cat`, which is most often a slip. Single letters pass: they are classes in EMNIST."""
    seen: dict[str, str] = {}
    for name in names:
        if len(name) < 2:
            continue
        twin = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if twin != name:
            raise TracekitError(
                f"the {what} {twin!r} and {name!r} differ only in letter case or the like. "
                "Spell them alike, or pass --case-sensitive if they are really two."
            )
