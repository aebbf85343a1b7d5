"""Finding a table's header below its title."""

from collections.abc import Sequence
from typing import Any

from hetrlhf.feedback.io.names import header_names
from hetrlhf.feedback.io.tables import column_name

MOST_TITLE_ROWS = 20


def header_position(rows: Sequence[Sequence[Any]]) -> int:
    """The first row with at least two of our column names; with none such, the very first."""
    return next((at for at, row in enumerate(rows) if header_names(map(column_name, row)) > 1), 0)
