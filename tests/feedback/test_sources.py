"""Folders, and the names that `columns` takes."""

import logging

import pytest

from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, UNSPLIT, VALIDATION
from tests.tiny import write_rows

ROW = {"prompt": "p", "chosen": "x", "rejected": "y", "worker_id": 7}
RATED = {"prompt": "p", "response": "x", "Q1": 4, "worker_id": 7}


def write_tables(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [ROW | {"prompt": name}])
    return folder


@pytest.mark.parametrize("name", ["week2.numbers", "week2.txt", "old/week2.jsonl.zst", "week2", "data.arrow"])
def test_a_file_that_may_hold_rows_is_never_passed_over(name, tmp_path):
    with pytest.raises(InputError, match=f"{name} may hold rows"):
        read_feedback(write_tables(tmp_path, ["week1.jsonl", name]))


def test_documents_are_named_and_linked_folders_are_read_once(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = write_tables(tmp_path / "votes", ["a.jsonl", "README.md", "LICENSE", ".git/x", "~$a.xlsx"])
    (folder / "_SUCCESS").touch()
    (folder / "more").symlink_to(write_tables(tmp_path / "elsewhere", ["b.jsonl"]))
    (folder / "round").symlink_to(folder)
    assert read_feedback(folder).prompts == ["a.jsonl", "b.jsonl"]
    assert "LICENSE, README.md, _SUCCESS" in caplog.text
    (folder / "lost.csv").symlink_to("absent.csv")
    with pytest.raises(InputError, match=r"lost\.csv: cannot be read"):
        read_feedback(folder)


@pytest.mark.parametrize(
    "splits",
    [
        dict.fromkeys(["ab_test_week2", "human_eval_week3", "week1", "dev_team/a", "train_tickets"], UNSPLIT),
        {"ab_test": UNSPLIT, "human_eval": UNSPLIT, "Train": TRAIN, "dev": VALIDATION, "test_2": TEST},
        {"data/train-00000-of-00002": TRAIN, "test/week1": TEST, "train/ab_test": TRAIN},
        {"votes_train": TRAIN, "votes_val": VALIDATION, "votes_test": TEST, "ab_test": UNSPLIT},
    ],
)
def test_only_the_name_of_a_split_marks_one(splits, tmp_path, caplog):
    feedback = read_feedback(write_tables(tmp_path, [f"{name}.jsonl" for name in splits]))
    found = zip(feedback.prompts, feedback.split.tolist(), strict=True)
    assert {name.removesuffix(".jsonl"): split for name, split in found} == splits
    assert len(caplog.records) == sum(split == UNSPLIT and name != "week1" for name, split in splits.items())


def test_the_parts_of_a_dataset_are_splits():
    parts = {name: [ROW] for name in ("train_prefs", "test_prefs", "ab_test_week2")}
    assert read_feedback(parts).split.tolist() == [TRAIN, TEST, UNSPLIT]


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        (ROW, {"anotator": "worker_id"}, "'anotator' is not one of our names; the nearest is 'annotator'"),
        (ROW, {"worker_id": "annotator"}, "did you mean annotator=worker_id"),
        (ROW, {"banana": "worker_id"}, "'banana' is not one of our names"),
        (RATED, {"anotator": "Q1"}, "the nearest is 'annotator'"),
        (RATED, {"rater": "worker_id"}, "'rater' is not one of our names"),
    ],
)
def test_an_unknown_name_in_columns_is_refused(row, columns, message):
    with pytest.raises(InputError, match=message):
        read_feedback([row], columns)


def test_an_axis_can_take_another_name():
    feedback = read_feedback([RATED], {"coverage": "Q1", "Annotator": "worker_id"})
    assert (feedback.axes, feedback.annotators) == (["coverage"], ["7"])


def test_a_table_named_state_is_read_unless_it_belongs_to_a_saved_dataset(tmp_path):
    for name in ("state", "city"):
        write_rows(tmp_path / f"{name}.json", [ROW | {"prompt": name}])
    assert len(read_feedback(tmp_path)) == 2
    (tmp_path / "dataset_info.json").write_text("{}")
    assert read_feedback(tmp_path).prompts == ["city"]
