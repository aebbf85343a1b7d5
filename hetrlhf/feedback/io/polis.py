"""A Polis export: its comments and its votes are separate files, which are joined here."""

import csv
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import cells
from hetrlhf.feedback.io.formats import read_table, whole_rows
from hetrlhf.feedback.io.tables import Coded, Table, missing_column

_FILE = re.compile(r"(.*?)(comments|participants?-votes|votes)\.csv")


def export_at(path: Path) -> dict[str, Path] | None:
    """The files of the export that a folder holds, or that a file is one of."""
    if path.is_dir():
        exports = list(filter(None, map(export_at, sorted(path.glob("*comments.csv")))))
        if len(exports) > 1:
            raise InputError(f"{path}: it holds several Polis exports; name one of their comments.csv files")
        return exports[0] if exports else None
    if (found := _FILE.fullmatch(path.name)) is None:
        return None
    files = {name: path.with_name(f"{found[1]}{name}.csv") for name in ("comments", "summary")}
    names = dict.fromkeys([found[2], "votes", "participants-votes", "participant-votes"])
    votes = [
        each
        for name in names
        if name != "comments" and (each := path.with_name(f"{found[1]}{name}.csv")).is_file()
    ]
    if not (votes and files["comments"].is_file()):
        return None
    with files["comments"].open("rb") as file:
        return files | {"votes": votes[0]} if b"comment-body" in file.readline(4096).lower() else None


def read_export(files: dict[str, Path]) -> Table:
    """A rating of 1 for each vote to agree and 0 for each to disagree. The prompt is the topic."""
    comments = _whole(read_table(files["comments"]), "comment_id", "comment_body")
    votes = _votes(files["votes"])
    row_of = {name: row for row, name in enumerate(cells.convert(comments, "comment_id", cells.identifier))}
    comment = cells.convert(votes, "comment_id", cells.identifier).array(lambda name: row_of.get(name, -1))
    vote = cells.numbers(votes, "vote", required=True)
    votes.refuse(~np.isin(vote, (-1, 0, 1)), "'vote' must be 1, -1 or 0")
    voter = Coded.of(votes.columns["voter_id"])
    time = (
        cells.numbers(votes, "timestamp", required=True)
        if "timestamp" in votes.columns
        else np.zeros(len(vote))
    )
    latest, order = np.zeros(len(vote), bool), time.argsort(kind="stable")[::-1]
    latest[order[np.unique((comment * len(voter.values) + voter.codes)[order], return_index=True)[1]]] = True
    hidden = np.append(_numbers(comments, "moderated") == -1, False)
    kept = np.ones(len(vote), bool)
    for unused, reason in (
        (comment < 0, "their comment is not in the export"),
        (~latest, "the voter changed that vote later"),
        (hidden[comment], "their comment was moderated out"),
        (vote == 0, "they are passes"),
    ):
        votes, kept = votes.counting((unused & kept).sum(), reason), kept & ~unused
    lead = np.nan_to_num(_numbers(comments, "agrees") - _numbers(comments, "disagrees"))
    votes = votes.noting(f"Recognised a Polis export, and read the votes in {files['votes'].name}.")
    # Polis's own database writes an agreement as -1, and some exports keep that.
    if lead[comment[kept]] @ vote[kept] < 0:
        vote, votes = -vote, votes.noting("The comments' own counts show that -1 is a vote to agree here.")
    columns = {
        "prompt": Coded.constant(_topic(files["summary"]), len(vote)),
        "response": Coded(list(comments.columns["comment_body"]), comment),
        "annotator": voter,
        "rating": (vote == 1).astype(float),
    }
    return replace(votes, columns=columns).select(kept)


def _votes(path: Path) -> Table:
    table = _whole(read_table(path))
    if "participant" in table.columns:
        names = [name for name in table.columns if name.isdigit()]
        cast = [cells.numbers(table, name, required=False) for name in names]
        matrix = np.reshape(cast, (len(names), len(table))).T
        rows, at = np.nonzero(~np.isnan(matrix))
        table = replace(table, columns={"voter_id": table.columns["participant"]}).take(rows)
        return replace(
            table, columns=table.columns | {"comment_id": Coded(names, at), "vote": matrix[rows, at]}
        )
    return _whole([table], "comment_id", "voter_id", "vote")


def _whole(chunks: Iterable[Table], *needed: str) -> Table:
    tables = list(whole_rows(chunks))
    for name in needed:
        if name not in tables[0].columns:
            raise missing_column(tables[0], name)
    columns = {name: [cell for table in tables for cell in table.columns[name]] for name in tables[0].columns}
    return replace(tables[0], columns=columns, numbers=[n for table in tables for n in table.numbers])


def _numbers(comments: Table, name: str) -> np.ndarray:
    return (
        cells.numbers(comments, name, required=False) if name in comments.columns else np.zeros(len(comments))
    )


def _topic(summary: Path) -> str:
    if not summary.is_file():
        return ""
    try:
        with summary.open(encoding="utf-8-sig") as file:
            facts = {row[0]: ",".join(row[1:]).strip() for row in csv.reader(file) if row}
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{summary}: cannot be read: {error}") from None
    return facts.get("topic") or facts.get("conversation-description", "")
