import json

import numpy as np
import pandas as pd
import pytest

from hetrlhf import InputError
from hetrlhf.feedback.io import tables
from hetrlhf.feedback.read import read_feedback
from tests.tiny import write_rows

KNOWN = {"x": (0.5, [1, 2]), "y": (-3, [3, 4.5]), "z": (7, [0, 0])}


def pair(first, second, sides=("chosen", "rejected"), columns=("chosen_{}", "rejected_{}")):
    row = {"prompt": "p", "choice": "b"}
    for text, side, column in zip((first, second), sides, columns, strict=True):
        row |= {side: text, column.format("judge"): KNOWN[text][0], column.format("vector"): KNOWN[text][1]}
    return row


def assert_known(feedback):
    for at, name in enumerate(("judge", "vector")):
        assert feedback.features[name].dtype == np.float32
        expected = [np.atleast_1d(KNOWN[text][at]) for text in feedback.responses]
        np.testing.assert_array_equal(feedback.features[name], expected)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("naming", [(), (("response_a", "response_b"), ("{}_a", "{}_b"))])
def test_each_item_has_its_own_numbers(tmp_path, suffix, naming):
    rows, path = [pair(*texts, *naming) for texts in ("xy", "zx", "yz")], tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        write_rows(path, rows)
    else:
        getattr(pd.DataFrame(rows), f"to_{suffix}")(path)
    feedback = read_feedback(path, features=["judge", "vector"])
    assert feedback.responses == ["x", "y", "z"]
    assert_known(feedback)
    assert_known(last := feedback.select(np.array([2])).compact())
    assert last.responses == ["y", "z"]


def test_a_feature_is_no_axis_and_no_rank():
    rows = [{"prompt": "p", "response": "x", "annotator": "a", "rank": 3, "style": 1}]
    feedback = read_feedback(rows, features=["rank"])
    assert (feedback.kind, feedback.axes, feedback.features["rank"].tolist()) == ("ratings", ["style"], [[3]])
    assert read_feedback(rows, features=["rank", "style"]).kind == "demonstrations"


@pytest.mark.parametrize("chunk", [1, 9])
def test_one_text_with_other_values_is_another_item(monkeypatch, chunk):
    monkeypatch.setattr(tables, "CHUNK_ROWS", chunk)
    rows = [pair("x", "y"), pair("x", "y") | {"chosen_judge": 9}, pair("y", "x")]
    feedback = read_feedback(rows, features=["judge"])
    assert feedback.features["judge"][feedback.items, 0].tolist() == [[0.5, -3], [9, -3], [-3, 0.5]]
    assert feedback.responses == ["x", "y", "x"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chosen_judge": None}, "line 2: 'chosen_judge' is missing"),
        ({"chosen_judge": "inf"}, "line 2: 'chosen_judge' must be a finite number"),
        ({"chosen_judge": 1e300}, "line 2: 'chosen_judge' holds a number that is not finite"),
        ({"rejected_vector": None}, "line 2: 'rejected_vector' is missing"),
        ({"rejected_vector": [1, 2, 3]}, "line 2: 'rejected_vector' has 3 numbers, but 'vector' had 2"),
        ({"rejected_vector": [1, None]}, "line 2: 'rejected_vector' must be a list of finite numbers"),
        ({"rejected_vector": "[1, NaN]"}, "line 2: 'rejected_vector' must be a list of finite numbers"),
        ({"rejected_vector": [[1], [2, 3]]}, "line 2: 'rejected_vector' must be a list of finite numbers"),
    ],
)
def test_a_bad_value_is_named(tmp_path, change, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(pair('x', 'y'))}\n{json.dumps(pair('x', 'y') | change)}")
    with pytest.raises(InputError, match=f"a.jsonl, {message}"):
        read_feedback(tmp_path / "a.jsonl", features=["judge", "vector"])


@pytest.mark.parametrize("passed", [(True, False), ("TRUE", "false")])
def test_a_check_that_passed_or_failed_is_a_feature(passed):
    row = pair("x", "y") | dict(zip(("chosen_compiles", "rejected_compiles"), passed, strict=True))
    assert read_feedback([row], features="compiles,").features["compiles"].tolist() == [[1], [0]]


def test_an_absent_feature_is_named():
    with pytest.raises(InputError, match="the feature 'length' needs a column 'chosen_length'"):
        read_feedback([pair("x", "y")], features=["length"])
