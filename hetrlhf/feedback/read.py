"""From tables to `Feedback`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from tqdm.auto import tqdm

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import canonical
from hetrlhf.feedback.io import layouts
from hetrlhf.feedback.io.bad_rows import Tolerance
from hetrlhf.feedback.io.features import Features
from hetrlhf.feedback.io.sources import Source, read_source, source_name
from hetrlhf.feedback.io.tables import BadRows, Table, column_name
from hetrlhf.feedback.mixed import by_layout
from hetrlhf.feedback.records import (
    ANONYMOUS,
    Feedback,
    Kind,
    Prompt,
)
from hetrlhf.feedback.rows import Rows


def read_feedback(
    source: Source,
    columns: Mapping[str, str] | None = None,
    *,
    axes: Sequence[str] | None = None,
    features: Iterable[str] | None = None,
    responses_only: bool = False,
    skip_bad_rows: bool | None = None,
) -> Feedback:
    """Read feedback in any documented layout. Every row is kept, counted in a note, or named in an error.

    Args:
        source: a file, folder, address, hub name, Dataset, DataFrame, list of rows, or `Feedback`.
        columns: our column names mapped to the table's, such as `{"annotator": "worker_id"}`, or to paths
            into them, such as `votes[].worker`.
        axes: the rating columns; by default, the numeric columns that are not ids or times.
        features: names of numbers or vectors that the table gives for each response: `NAME` beside
            `response`, `chosen_NAME` and `rejected_NAME`, or `NAME_a` and `NAME_b`.
        responses_only: read each `response` row alone, ignoring ranks, ratings and probabilities, and
            pairs without a `choice` as ties.
        skip_bad_rows: leave out a rare bad row, and name it. By default this holds unless `responses_only`,
            whose callers answer row by row.
    """
    features = [*filter(None, map(str.strip, features.split(",")))] if isinstance(features, str) else features
    if isinstance(source, Feedback):
        require_features(source, features or ())
        return source
    rows = Rows([column_name(axis) for axis in axes or ()], Features(features or ()), responses_only)
    tolerance = Tolerance(not responses_only if skip_bad_rows is None else skip_bad_rows)
    with tqdm(desc="Reading", unit=" rows", delay=2, leave=False, disable=None) as progress:
        for table in read_source(source):
            tolerance.rows += len(table)
            if table.broken:
                tolerance.rows += len(table.broken.causes)
                tolerance.add(table.broken)
            rows.chunk += 1
            for part in by_layout(table, columns or {}, not responses_only):
                _add_good_rows(rows, *part, tolerance)
            progress.update(len(table))
    tolerance.require_rare()
    feedback = rows.feedback(source_name(source))
    counts = np.bincount(feedback.annotator - ANONYMOUS)[1:].tolist()
    for note in tolerance.notes(dict(zip(feedback.annotators, counts, strict=True))):
        feedback = feedback.noting(note)
    if empty := sum(not response.strip() for response in feedback.responses):
        feedback = feedback.noting(f"{empty:,} distinct responses are empty; they are read as empty text.")
    if feedback.annotators and (anonymous := (feedback.annotator == ANONYMOUS).sum()):
        feedback = feedback.noting(f"{anonymous:,} rows name no annotator; they stand for the population.")
    if twins := _look_alikes(feedback.annotators):
        feedback = feedback.noting(f"The ids {twins} look alike, and are read as two annotators.")
    if feedback.kind in ("rankings", "opinions") and (twins := _look_alikes(feedback.prompts)):
        feedback = feedback.noting(f"The prompts {twins} look alike, and their rows are not gathered as one.")
    for column in feedback.unread:
        feedback = feedback.noting(f"The '{column}' column is not used: every response counts alike.")
    if feedback.axes:
        feedback = feedback.noting(f"Rated axes: {', '.join(feedback.axes)}.")
    return rows.gathered(feedback)


def _look_alikes(texts: Iterable[Prompt]) -> str | None:
    """The first two that differ only in case, spacing or the like, as they would be quoted."""
    seen: dict[bytes, Prompt] = {}
    for text in texts:
        if (first := seen.setdefault(canonical(text), text)) != text:
            return f"{first!a:.60} and {text!a:.60}"
    return None


def _add_good_rows(rows: Rows, table: Table, columns: Mapping[str, str], tolerance: Tolerance) -> None:
    while True:
        try:
            wanted = {*rows.axes, *rows.features.spellings()}
            return rows.add(layouts.as_plain(table, columns, wanted, not rows.responses_only))
        except BadRows as bad:
            tolerance.add(bad)
            table = table.select(~np.isin(table.numbers, list(bad.causes)))
        except InputError:
            tolerance.require_rare()  # a broken line is likelier the cause than what its absence led to
            raise


def require_features(feedback: Feedback, names: Iterable[str]) -> None:
    """`names` may map each to the size that it must have."""
    for name in names:
        if name not in feedback.features:
            raise InputError(f"{feedback.source} was read without the feature '{name}'")
        if isinstance(names, Mapping) and (size := feedback.features[name].shape[1]) != names[name]:
            raise InputError(f"{feedback.source}: '{name}' has {size:,} numbers, and needs {names[name]:,}")


def require_kind(feedback: Feedback, kinds: Sequence[Kind], purpose: str) -> None:
    """Refuse feedback of a kind that `purpose` cannot use, naming the columns that it needs."""
    needs = {
        "comparisons": "comparisons (columns chosen, rejected; or response_a, response_b, choice)",
        "rankings": "rankings (response, rank)",
        "ratings": "ratings (response, and a numeric column per axis)",
        "opinions": "opinions (response, probability)",
        "demonstrations": "responses (response)",
        "prompts": "prompts",
        "mixed": "a mix of those",
    }
    if feedback.kind not in kinds:
        wanted = " or ".join(needs[kind] for kind in kinds)
        held = " and ".join(own.kind for own in feedback.by_kind())
        raise InputError(f"{feedback.source}: {purpose} needs {wanted}, but the table holds {held}")
