"""Reading what the client half sends. Nothing in it is trusted: a value that makes no sense is unknown."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracekit.schema import Profile
from tracekit_flower.recorder.server import profiles, values

MAX_REPORT_CHARACTERS = 2**20


@dataclass(frozen=True)
class Report:
    """What a client said about itself and about one message."""

    id: str | None
    seconds: float | None
    steps: int | None
    update_norm: float | None
    failed: bool
    claims: Mapping[str, Any]
    """The profile as it was sent. It seldom changes, so it is compared first and checked only when it is new."""
    private: bool = False
    """Whether the client keeps its update norm back."""
    protected: bool = False
    """Whether the client knows of the app's privacy mechanism, so that what it still sends was asked for."""

    @cached_property
    def profile(self) -> Profile:
        return Profile.model_validate(profiles.fields_of(profiles.facts_in(self.claims)))


def parse(sent: object) -> Report | None:
    """The report in the JSON text `sent`, or None if there is none or it is too long."""
    if not isinstance(sent, str) or len(sent) > MAX_REPORT_CHARACTERS:
        return None
    try:
        fields = json.loads(sent)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    name, claims, norm = fields.get("id"), fields.get("profile"), values.number(fields.get("update_norm"))
    seconds = values.amount(fields.get("seconds"))
    return Report(
        id=values.text(name) if isinstance(name, str) and name else None,
        seconds=seconds if seconds is not None and seconds <= values.MAX_COUNT else None,
        steps=values.count(fields.get("steps")),
        update_norm=None if norm is None or norm < 0 else norm,
        failed=fields.get("failed") is True,
        claims=claims if isinstance(claims, dict) else {},
        private=fields.get("private") is True,
        protected=fields.get("protected") is True,
    )


def of_failure(name: str) -> Report:
    """All that is known of a client that raised: its id."""
    return Report(values.text(name) or None, seconds=None, steps=None, update_norm=None, failed=True, claims={})
