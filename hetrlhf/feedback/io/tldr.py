"""OpenAI's TL;DR feedback (Stiennon et al. 2020), rewritten into the ordinary layouts."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hetrlhf.feedback.io.tables import Table

logger = logging.getLogger(__name__)

AXES = ("overall", "accuracy", "coverage", "coherence")

# The hub repository is a loading script, which `datasets` refuses; its Parquet conversion is not.
_HUB = "hf://datasets/openai/summarize_from_feedback@refs/convert/parquet"
_ORIGINALS = "https://openaipublic.blob.core.windows.net/summarize-from-feedback/dataset"
_TWINS = ("batch0_cnndm", "cnndm0")  # the same comparisons, released twice
_BATCHES = [*(f"batch{number}" for number in (*range(3, 21), 22)), "cnndm0", "cnndm2", "edit_b2_eval_test"]
_AXIS_BATCHES = ["cnndm1", "cnndm3", "cnndm4", "tldraxis1", "tldraxis2"]

RELEASES = {
    "openai/summarize_from_feedback": [
        f"{_HUB}/comparisons/{split}/0000.parquet" for split in ("train", "validation")
    ],
    "openai/summarize_from_feedback:axis": [
        f"{_HUB}/axis/{split}/0000.parquet" for split in ("validation", "test")
    ],
    "openai-originals:comparisons": [f"{_ORIGINALS}/comparisons/{batch}.json" for batch in _BATCHES],
    "openai-originals:axis": [f"{_ORIGINALS}/axis_evals/{batch}.json" for batch in _AXIS_BATCHES],
}
RELEASES["openai/summarize_from_feedback:comparisons"] = RELEASES["openai/summarize_from_feedback"]
POSTS = "trl-lib/tldr"
"""The corpus that the feedback is about, for SFT and for PPO's prompts."""


def with_our_prompts(table: Table) -> Table:
    """POSTS puts a blank line between a prompt's fields. A reward trained on the feedback has seen none."""
    prompts = [
        re.sub(r"(?s)\A(.*?)\n(\nTITLE: .*?)\n(\nPOST: .*)\n(\nTL;DR:)\Z", r"\1\2\3\4", prompt)
        for prompt in table.columns["prompt"]
    ]
    return replace(table, columns=table.columns | {"prompt": prompts})


def without_repeats(tables: Iterable[Table]) -> Iterator[Table]:
    """Of the batch that was released under two names, the copy that comes first."""
    first, repeats = None, 0
    for table in tables:
        batches = list(table.columns.get("batch", ())) if is_tldr(table) else []
        first = first or next((batch for batch in batches if batch in _TWINS), None)
        repeated = np.array([batch in _TWINS and batch != first for batch in batches], bool)
        repeats += repeated.sum()
        if not repeated.any():
            yield table
        elif not repeated.all():
            yield table.select(~repeated)
    if repeats:
        logger.warning(f"Left out {repeats:,} TL;DR comparisons that repeat the batch {first}.")


def is_tldr(table: Table) -> bool:
    return "info" in table.columns and not {"summaries", "summary"}.isdisjoint(table.columns)


def as_plain_table(table: Table) -> Table:
    """The same rows with the columns of a comparisons or a ratings table."""
    convert = _comparison if "summaries" in table.columns else _rating
    rows = []
    for index, cells in enumerate(zip(*table.columns.values(), strict=True)):
        record = dict(zip(table.columns, cells, strict=True))
        try:
            rows.append({"prompt": _prompt(record["info"]), "annotator": record["worker"], **convert(record)})
        except KeyError as error:
            raise table.error(index, f"the TL;DR record has no {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise table.error(index, f"not a TL;DR record: {error}") from None
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    if "split" in table.columns:
        columns["split"] = table.columns["split"]
    return replace(table, columns=columns)


def _prompt(info: dict[str, Any]) -> str:
    title = info.get("title") or ""
    if info.get("post") is not None:
        subreddit = (info.get("subreddit") or "").removeprefix("r/")
        return f"SUBREDDIT: r/{subreddit}\nTITLE: {title}\nPOST: {info['post']}\nTL;DR:"
    if info.get("article") is None:
        raise KeyError("post or article")
    return f"TITLE: {title}\nARTICLE: {info['article']}\nTL;DR:"


def _summary(summary: dict[str, Any]) -> str:
    if not isinstance(summary["text"], str):
        raise TypeError(f"a summary must be text, not {summary['text']!r:.40}")
    # Some policies wrote a leading space and some did not; left as it is, it would give them away.
    return " " + summary["text"].strip()


def _comparison(record: dict[str, Any]) -> dict[str, Any]:
    first, second = map(_summary, record["summaries"])
    if record["choice"] not in (0, 1):
        raise ValueError(f"choice must be 0 or 1, not {record['choice']!r:.40}")
    return {"response_a": first, "response_b": second, "choice": "b" if record["choice"] else "a"}


def _rating(record: dict[str, Any]) -> dict[str, Any]:
    ratings = record["summary"]["axes"] or {}
    return {"response": _summary(record["summary"]), **{axis: ratings.get(axis) for axis in AXES}}
