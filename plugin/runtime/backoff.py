"""Exponential backoff that tolerates the wall clock being set back."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count, takewhile

from sqlalchemy import ColumnElement, case, literal, or_
from sqlalchemy.orm import InstrumentedAttribute

from plugin.database.tables import get_utc_now
from plugin.database.tables.base import UtcDateTime

CLOCK_TOLERANCE = timedelta(seconds=2)
"""How far the clocks of two services may differ without affecting a schedule."""


@dataclass(frozen=True)
class Backoff:
    """A delay that starts at `initial_seconds`, and doubles up to `max_seconds`."""

    initial_seconds: float
    max_seconds: float

    def get_delay(self, failure_count: int) -> timedelta:
        """Return the delay after `failure_count` consecutive failures."""
        return timedelta(
            seconds=min(self.initial_seconds * 2 ** min(failure_count - 1, 30), self.max_seconds)
        )

    def build_due_condition(
        self,
        due_at: InstrumentedAttribute[datetime | None],
        failure_count: InstrumentedAttribute[int],
    ) -> ColumnElement[bool]:
        """Return the SQL condition that `due_at` has passed.

        A time further ahead than this schedule can set was set before the clock went back, and is
        due as well.
        """
        now = get_utc_now()
        max_delay = timedelta(seconds=self.max_seconds)

        def get_horizon(delay: timedelta) -> ColumnElement[datetime]:
            return literal(now + delay + CLOCK_TOLERANCE, UtcDateTime())

        uncapped_counts = takewhile(lambda number: self.get_delay(number) < max_delay, count())
        horizons = {number: get_horizon(self.get_delay(number)) for number in uncapped_counts}
        horizon = case(horizons, value=failure_count, else_=get_horizon(max_delay))
        return or_(due_at <= now, due_at > horizon)
