"""The rules for one profile agree with the validator's on columns."""

from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from tracekit import Trace, validate
from tracekit.format.consistency import DATA_FIELDS, consistent
from tracekit.schema import Origin

COUNT = st.none() | st.integers(0, 4)
COUNTS = st.none() | st.dictionaries(st.sampled_from("abc"), st.integers(0, 3))
ORIGINS = st.dictionaries(
    st.sampled_from([field for fields in DATA_FIELDS.values() for field in fields]),
    st.sampled_from([origin for origin in get_args(Origin) if origin != "withheld"]),
)
PROFILES = st.fixed_dictionaries(
    {},
    optional={
        "volume": COUNT,
        "label_counts": COUNTS,
        "distinct_labels": COUNT,
        "eval_volume": COUNT,
        "eval_label_counts": COUNTS,
        "min_count": st.none() | st.integers(1, 3),
        "origins": ORIGINS,
    },
)


@given(PROFILES)
def test_a_profile_is_consistent_where_the_validator_finds_nothing(profile):
    places = [finding.place for finding in validate(Trace([{"id": "a", **profile}]))]
    assert consistent(profile, "eval_label_counts") == all(".eval_" not in place for place in places)
    assert consistent(profile, "label_counts") == all(".eval_" in place for place in places)
