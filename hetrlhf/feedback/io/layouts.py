"""Which kind of feedback a table's columns hold."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.cells import looks_numeric
from hetrlhf.feedback.io.tables import Table, column_name
from hetrlhf.feedback.records import Kind

CHOSEN_REJECTED = ("chosen", "rejected")
A_OR_B = ("response_a", "response_b")
RESPONSE = ("response",)
_NAMES = (
    "prompt",
    *CHOSEN_REJECTED,
    *A_OR_B,
    *RESPONSE,
    "completion",
    "choice",
    "rank",
    "probability",
    "annotator",
    "split",
)
_NOT_AN_AXIS = re.compile(
    r"prompt|response|annotator|split|rank|probability|(.*_)?(id|index|idx|time|timestamp|date)|unnamed.*|__.*"
)


def renamed(table: Table, columns: Mapping[str, str]) -> Table:
    """Apply `columns`, which maps our names to the table's."""
    cells = dict(table.columns)
    theirs = {column_name(ours): column_name(name) for ours, name in columns.items()}
    for ours, name in theirs.items():
        if ours not in _NAMES and not _names_an_axis(table, theirs, ours):
            nearest = difflib.get_close_matches(ours, _NAMES, 1, cutoff=0)[0]
            hint = f"did you mean {name}={ours}?" if name in _NAMES else f"the nearest is '{nearest}'"
            raise InputError(f"columns: '{ours}' is not one of our names; {hint} (ours: {', '.join(_NAMES)})")
        if name not in table.columns:
            raise missing_column(table, name)
        cells.pop(name, None)
    cells.update({ours: table.columns[name] for ours, name in theirs.items()})
    if "response" not in cells and "completion" in cells:
        cells["response"] = cells.pop("completion")
    return replace(table, columns=cells)


def _names_an_axis(table: Table, theirs: Mapping[str, str], ours: str) -> bool:
    """A column of ratings may take any name that is not a slip for one of ours."""
    if not {"response", "completion"} & {*table.columns, *theirs} or difflib.get_close_matches(
        ours, _NAMES, 1, 0.75
    ):
        return False
    cells = table.columns.get(theirs[ours], ())
    rated = looks_numeric(cells) or (len(cells) > 0 and not any(cells))
    return rated and not (_NOT_AN_AXIS.fullmatch(ours) or _NOT_AN_AXIS.fullmatch(theirs[ours]))


def layout_of(table: Table, responses_only: bool) -> tuple[Kind, tuple[str, ...]]:
    """The kind of feedback and the columns that hold responses. Ratings count as demonstrations here."""
    present = table.columns.keys()
    kind: Kind
    responses: tuple[str, ...]
    if present & set(CHOSEN_REJECTED) and not present >= {*A_OR_B, "choice"}:
        # A conversation carries its own prompt.
        conversations = not isinstance(table.columns.get("chosen", [""])[0], str)
        kind, responses, needed = "comparisons", CHOSEN_REJECTED, [] if conversations else ["prompt"]
    elif present & set(A_OR_B):
        kind, responses, needed = (
            "comparisons",
            A_OR_B,
            ["prompt"] if responses_only else ["prompt", "choice"],
        )
    elif "rank" in present and not responses_only:
        kind, responses, needed = "rankings", RESPONSE, ["prompt", "annotator"]
    elif "probability" in present and not responses_only:
        kind, responses, needed = "opinions", RESPONSE, ["prompt", "annotator"]
    elif "response" in present:
        kind, responses, needed = "demonstrations", RESPONSE, ["prompt"]
    else:
        kind, responses, needed = "prompts", (), ["prompt"]
    for name in (*responses, *needed):
        if name not in present:
            raise missing_column(table, name)
    return kind, responses


def axes_of(table: Table) -> list[str]:
    """The numeric columns that are not ids or times."""
    return [
        name
        for name, cells in table.columns.items()
        if not _NOT_AN_AXIS.fullmatch(name) and looks_numeric(cells)
    ]


def missing_column(table: Table, name: str) -> InputError:
    found = ", ".join(table.columns)
    return InputError(
        f"{table.name}: missing column '{name}' (found: {found:.200}); "
        "the header comes first, and the `columns` setting renames"
    )
