"""A rare bad row is left out and named. Any more, and the first one stops the reading."""

from collections import Counter
from collections.abc import Mapping

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.tables import MOST_BAD_IN_A_CHUNK, BadRows

ROWS_PER_BAD_ROW = 2_000
_OWN_ROWS_PER_BAD_ROW = 10
_NAMED = 5


class Tolerance:
    def __init__(self, allowed: bool) -> None:
        self.allowed, self.rows = allowed, 0
        self.errors: list[str] = []
        self._owners: Counter[str] = Counter()

    def add(self, bad: BadRows) -> None:
        self.errors += bad.causes.values()
        self._owners.update(bad.owners)
        if not self.allowed or len(self.errors) > MOST_BAD_IN_A_CHUNK + self.rows / ROWS_PER_BAD_ROW:
            raise InputError(self.errors[0])

    def require_rare(self) -> None:
        if len(self.errors) * ROWS_PER_BAD_ROW > self.rows:
            raise InputError(self.errors[0])

    def notes(self, kept: Mapping[str, int]) -> list[str]:
        """`kept` counts each annotator's good rows. Many bad ones would bias a person's reward."""
        for name, lost in self._owners.items():
            if lost > 1 and lost * _OWN_ROWS_PER_BAD_ROW > kept.get(name, 0):
                raise InputError(
                    f"{self.errors[0]}; annotator {name!r:.40} has {lost} bad rows, too many to skip"
                )
        more = f"; and {len(self.errors) - _NAMED:,} more" if len(self.errors) > _NAMED else ""
        listed = "; ".join(self.errors[:_NAMED])
        return [f"Left out {len(self.errors):,} bad rows of {self.rows:,}: {listed}{more}."] if listed else []
