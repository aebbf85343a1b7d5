import csv
import gzip
import io
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf import InputError
from hetrlhf.feedback.io import formats, tables
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, UNSPLIT, VALIDATION
from tests.tiny import write_rows

ROWS = [
    {"prompt": 'Say "hi", please;\nnow', "chosen": "None", "rejected": "42", "annotator": "007"},
    {"prompt": "Café?", "chosen": "null", "rejected": "a\tb", "annotator": "NA"},
    {"prompt": "Café?", "chosen": "a\tb", "rejected": "no", "annotator": "7"},
]


def as_rows(feedback):
    return [
        {
            "prompt": feedback.prompts[prompt],
            "chosen": feedback.responses[first],
            "rejected": feedback.responses[second],
            "annotator": feedback.annotators[annotator],
        }
        for prompt, (first, second), annotator in zip(
            feedback.prompt, feedback.items, feedback.annotator, strict=True
        )
    ]


def as_csv(rows, delimiter=",", header=None):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FILES = {
    "a.jsonl": LINES.encode(),
    "blank_lines.jsonl": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv": as_csv(ROWS).encode(),
    "A.CSV.gz": gzip.compress(as_csv(ROWS).encode()),
    "spaced.csv": "\n".join(
        ", ".join('"' + cell.replace('"', '""') + '"' for cell in row)
        for row in [ROWS[0], *map(dict.values, ROWS)]
    ).encode(),
    "a.tsv": as_csv(ROWS, "\t").encode(),
    "excel.csv": (as_csv(ROWS, ";", [" Prompt", "CHOSEN", "Rejected ", "Annotator"]) + ";;;\r\n").encode(
        "utf-8-sig"
    ),
    "windows.csv": as_csv(ROWS).replace(";\n", ";\r\n").encode(),
    "extra.csv": as_csv([{"": 1} | row | {"Took (s)": "1,5"} for row in ROWS]).encode(),
    "extra.jsonl": "".join(json.dumps({"meta": {"a": [1]}} | row) + "\n{}\n" for row in ROWS).encode(),
    "empty_rows.json": json.dumps([dict.fromkeys(ROWS[0], ""), *ROWS, dict.fromkeys(ROWS[0])]).encode(),
    "empty_rows.parquet": pd.DataFrame([*ROWS, {}]).rename(columns=str.title).to_parquet(),
    "a.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_type_gives_the_rows_as_written(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert as_rows(read_feedback(tmp_path / name)) == ROWS


@pytest.mark.parametrize("block", [1, 7, len(LINES.splitlines()[0]), len(LINES.splitlines()[0]) + 1])
def test_line_numbers_hold_across_blocks(tmp_path, monkeypatch, block):
    monkeypatch.setattr(formats, "_BLOCK_CHARACTERS", block)
    (tmp_path / "a.jsonl").write_text(LINES + "\n\n" + LINES)
    assert as_rows(read_feedback(tmp_path / "a.jsonl")) == ROWS * 2
    assert [n for table in formats.read_table(tmp_path / "a.jsonl") for n in table.numbers] == [
        1,
        2,
        3,
        6,
        7,
        8,
    ]


@pytest.mark.parametrize("wrap", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_tables_in_memory(wrap):
    assert as_rows(read_feedback(wrap(ROWS))) == ROWS


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), min_size=3, max_size=3))
def test_any_text_survives_a_csv(tmp_path_factory, texts):
    rows = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) | {"annotator": "x"}]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(as_csv(rows).encode())
    assert as_rows(read_feedback(path)) == rows


def test_a_folder_takes_splits_from_file_names_and_ids_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_ROWS", 2)
    write_rows(tmp_path / "latest.jsonl", [ROWS[0] | {"annotator": 7}])
    write_rows(tmp_path / "evaluation.jsonl", ROWS[:1])
    write_rows(tmp_path / "test.jsonl", ROWS[:1])
    (tmp_path / "train-0001.csv").write_text(as_csv(ROWS))
    feedback = read_feedback(tmp_path)
    assert feedback.split.tolist() == [VALIDATION, UNSPLIT, TEST, TRAIN, TRAIN, TRAIN]
    assert feedback.annotators == ["007", "7", "NA"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_hub_dataset_keeps_its_splits_and_its_text(suffix, tmp_path, monkeypatch):
    (folder := tmp_path / "repository").mkdir()
    for part in ("train", "test"):
        (folder / f"{part}.{suffix}").write_bytes(FILES[f"a.{suffix}"])
    for name in ("load_dataset", "load_dataset_builder"):

        def local(*names, load=getattr(datasets, name)):  # noqa: B008
            assert names == ("owner/name", "subset")
            return load(str(folder), cache_dir=str(tmp_path / "cache"))

        monkeypatch.setattr(datasets, name, local)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    feedback = read_feedback("owner/name:subset")
    assert feedback.split.tolist() == [TRAIN] * 3 + [TEST] * 3
    assert as_rows(feedback) == ROWS * 2


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no such feature")
def test_a_datasets_class_labels_and_mixed_cells_are_read_as_it_shows_them(tmp_path):
    reply = {"role": "assistant", "content": "Yes."}
    rows = [
        {"prompt": "Hi.", "response": [reply], "annotator": "7"},
        {
            "prompt": [{"role": "user", "content": "Go?"}],
            "response": [reply | {"name": "n"}],
            "annotator": "3",
        },
    ]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json").class_encode_column("annotator")
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "rows.parquet"):
        feedback = read_feedback(source)
        assert feedback.prompts == [(("user", "Hi."),), (("user", "Go?"),)]
        assert (feedback.responses, feedback.annotators) == (["Yes."] * 2, ["7", "3"])


def test_a_spaced_header_takes_no_space_from_the_text(tmp_path):
    (tmp_path / "a.csv").write_text("prompt, chosen, rejected, annotator\nTL;DR:, one, two,dana\n")
    assert read_feedback(tmp_path / "a.csv").responses == [" one", " two"]


def test_items_are_numbered_alike_however_the_file_is_chunked(monkeypatch):
    whole = read_feedback(ROWS)
    monkeypatch.setattr(tables, "CHUNK_ROWS", 1)
    assert read_feedback(ROWS).items.tolist() == whole.items.tolist() == [[0, 1], [2, 3], [3, 4]]


def test_columns_are_renamed_and_a_tie_is_half_a_win():
    rows = [
        {"Q": "p", "Response A": "x", "response_b": "y", "choice": choice} for choice in ("A", " b", "Tie")
    ]
    feedback = read_feedback(rows, {"prompt": "q"})
    assert feedback.values[:, 0].tolist() == [1, 0, 0.5]
    assert feedback.responses == ["x", "y"]


def test_pairs_need_a_choice_unless_only_their_text_is_wanted():
    rows = [{"prompt": "p", "response_a": "x", "response_b": "y"}]
    assert read_feedback(rows, responses_only=True).values.tolist() == [[0.5]]
    with pytest.raises(InputError, match="missing column 'choice'"):
        read_feedback(rows)


def test_ranks_that_go_unread_are_mentioned():
    feedback = read_feedback([{"prompt": "p", "response": "r", "rank": 2}], responses_only=True)
    assert feedback.kind == "demonstrations" and "'rank' column is not used" in feedback.notes[0]


def test_every_conversation_layout_gives_the_same_record():
    user, good, bad = (
        {"role": role, "content": text}
        for role, text in [("user", "Hi"), ("assistant", "good"), ("assistant", "bad")]
    )
    whole = {"chosen": [user, good], "rejected": [user, bad]}
    for row in (
        whole,
        whole | {"prompt": "Hi"},
        {"prompt": [user], "chosen": [good], "rejected": [bad]},
        {"prompt": [user], "chosen": "good", "rejected": "bad"},
    ):
        feedback = read_feedback([row])
        assert (feedback.prompts, feedback.responses) == ([(("user", "Hi"),)], ["good", "bad"])


def test_rankings_are_gathered_from_scattered_rows():
    cells = [("x", "ann", 2), ("x", "bob", 1), ("y", "ann", 1), ("y", "bob", 1), ("z", "ann", 3)]
    feedback = read_feedback([{"prompt": "p", "response": r, "annotator": a, "rank": k} for r, a, k in cells])
    assert feedback.items.tolist() == [[0, 1, 2], [0, 1, -1]]
    assert feedback.rows.tolist() == [[0, 2, 4], [1, 3, -1]]
    pairs = feedback.pairs()
    found = sorted(zip(pairs.annotator, *pairs.items.T, pairs.values[:, 0], strict=True))
    assert found == [(0, 0, 1, 0), (0, 0, 2, 1), (0, 1, 2, 1), (1, 0, 1, 0.5)]


def test_ratings_take_numeric_columns_but_not_ids(tmp_path):
    (tmp_path / "r.csv").write_text("id;prompt;response;note;style;facts\n1;p;x;fine;3,5;\n2;p;y;poor;NA;2\n")
    feedback = read_feedback(tmp_path / "r.csv")
    assert (feedback.kind, feedback.axes) == ("ratings", ["style", "facts"])
    np.testing.assert_array_equal(feedback.values, [[3.5, np.nan], [np.nan, 2]])


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"prompt": "p"}, "prompts"),
        ({"prompt": "p", "completion": "r"}, "demonstrations"),
        ({"prompt": "p", "response": "r", "annotator": 1, "probability": "100%"}, "opinions"),
    ],
)
def test_the_other_layouts(row, kind):
    assert read_feedback([row]).kind == kind


GOOD = json.dumps(ROWS[1]) + "\n"
RANKED = "prompt,response,annotator,rank\np,x,a,1\n"
BAD = {
    "empty.jsonl": ("", "empty.jsonl: the file is empty"),
    "header.csv": ("prompt,chosen,rejected\n", "header.csv: the file is empty"),
    "column.csv": ("prompt,chosen\np,x\n", "column.csv: missing column 'rejected'"),
    "twice.csv": ("prompt,chosen,Chosen\np,x,y\n", "line 1: the column 'chosen' appears twice"),
    "broken.jsonl": (GOOD + "\n" + GOOD[:20], "broken.jsonl, line 3: not valid JSON"),
    "number.jsonl": (GOOD + json.dumps(ROWS[1] | {"rejected": 5}), "line 2: 'rejected' must be text"),
    "list.jsonl": (GOOD + json.dumps(ROWS[1] | {"rejected": ["x"]}), "line 2: 'rejected' must be text"),
    "absent.jsonl": (GOOD + '{"prompt": "p", "chosen": "x"}', "line 2: 'rejected' is missing"),
    "id.jsonl": (json.dumps(ROWS[1] | {"annotator": 10**22 + 1}), "line 1: 'annotator' is a number too long"),
    "utf16.csv": (RANKED.encode("utf-16").decode("latin-1"), "not UTF-8"),
    "scalar.jsonl": (GOOD + "3", "line 2: expected an object"),
    "deep.jsonl": ('{"a":' * 5000 + "1" + "}" * 5000, "line 1: not valid JSON"),
    "long.jsonl": (json.dumps(ROWS[1] | {"chosen": "x" * 1_000_001}), "line 1: 'chosen' has 1,000,001 char"),
    "split.jsonl": (
        json.dumps(ROWS[1] | {"split": "tset"}),
        "line 1: 'split' must be train, validation or test",
    ),
    "ragged.csv": ('prompt,chosen,rejected\n"p\nq",x,y\np,x,y,z\n', "ragged.csv, line 4: 4 fields"),
    "quote.csv": ('prompt,chosen,rejected\np,x,y\np,"x,y\n', "line 3: a quoted field is broken"),
    "title.csv": ("My votes\nasked,good,bad\np,x,y\n", "put the header first"),
    "latin.csv": ("prompt\ncaf\xe9\n", "not UTF-8"),
    "thousand.csv": (RANKED + 'p,y,a,"1,234"\n', "line 3: 'rank' must be a finite number"),
    "mixed.csv": ("prompt;response;a;b\np;x;1,5;2\np;y;3;1.200\n", "line 3: 'b' '1.200' is ambiguous"),
    "total.csv": (
        "prompt,response,annotator,a\np,x,w,1\nTotal,,,1\n",
        "line 3: no annotator and no response",
    ),
    "repeat.csv": (
        RANKED.replace("rank", "probability") + "p,y,a,0\np,x,a,0\n",
        "line 4: this annotator already has a row",
    ),
    "fake.parquet": ("text", "not a readable Parquet file"),
    "fake.jsonl.gz": ("text", "cannot be read"),
    "notes.docx": ("text", "unknown file type"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_the_place_and_the_cause(tmp_path, name):
    text, message = BAD[name]
    (tmp_path / name).write_bytes(text.encode("latin-1"))
    with pytest.raises(InputError, match=message):
        read_feedback(tmp_path / name)
