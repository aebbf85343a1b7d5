import functools
import http.server
import threading

import datasets
import numpy as np
import pytest

from hetrlhf import InputError
from hetrlhf.feedback.io import sources, tables, tldr
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TRAIN, VALIDATION
from hetrlhf.feedback.splits import assign_splits
from tests.tiny import write_rows

NOTHING = dict.fromkeys(("post", "subreddit", "article", "site"))
RECORDS = [
    {
        "info": NOTHING | info,
        "summaries": [{"text": " one", "note": None}, {"text": "two", "note": None}],
        "choice": choice,
        "worker": worker,
        "split": split,
    }
    for info, choice, worker, split in [
        ({"title": "T", "post": "P", "subreddit": "r/cats"}, 1, "w1", "train"),
        ({"title": "N", "article": "A", "site": "cnn"}, 0, "w2", "valid2"),
    ]
]


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("file", ["batch3.json", "0000.parquet"])
def test_a_release_is_fetched_as_plain_files_with_its_workers(
    tmp_path, server, empty_cache, monkeypatch, file
):
    write_rows(tmp_path / "batch3.json", RECORDS)
    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "0000.parquet")
    monkeypatch.setitem(tldr.RELEASES, "openai/summarize_from_feedback", [f"{server}/{file}"])
    feedback = read_feedback("openai/summarize_from_feedback")
    assert feedback.prompts == [
        "SUBREDDIT: r/cats\nTITLE: T\nPOST: P\nTL;DR:",
        "TITLE: N\nARTICLE: A\nTL;DR:",
    ]
    assert [feedback.responses[item] for item in feedback.items[0]] == [" one", " two"]
    assert feedback.values[:, 0].tolist() == [0, 1]
    assert (feedback.annotators, feedback.split.tolist()) == (["w1", "w2"], [TRAIN, VALIDATION])


def test_an_address_is_read_afresh_and_its_query_is_kept_out_of_reports(tmp_path, server):
    for records in (RECORDS, RECORDS[:1]):
        write_rows(tmp_path / "votes.jsonl", records)
        feedback = read_feedback(f"{server}/votes.jsonl?key=secret")
        assert (len(feedback), feedback.source) == (len(records), f"{server}/votes.jsonl")
    with pytest.raises(InputError, match=r"absent\.csv: cannot be downloaded: [^?]*$"):
        read_feedback(f"{server}/absent.csv?key=secret")


def test_the_batch_that_was_released_twice_counts_once(tmp_path, server, empty_cache, monkeypatch, caplog):
    batches = {
        name: [each | {"batch": name} for each in RECORDS] for name in ("batch0_cnndm", "batch3", "cnndm0")
    }
    for name, records in batches.items():
        write_rows(tmp_path / f"{name}.json", records)
        assert len(read_feedback(tmp_path)) == (2 if name == "batch0_cnndm" else 4)
    write_rows(tmp_path / "all.json", [record for records in batches.values() for record in records])
    monkeypatch.setitem(tldr.RELEASES, "openai/summarize_from_feedback", [f"{server}/all.json"])
    assert len(read_feedback("openai/summarize_from_feedback")) == 4
    assert caplog.text.count("Left out 2 TL;DR comparisons") == 2


def test_the_corpus_of_posts_gets_the_prompts_that_the_feedback_has(monkeypatch):
    row = {"prompt": "SUBREDDIT: r/cats\n\nTITLE: T\n\nPOST: P\n\nPOST: Q\n\nTL;DR:", "completion": " s"}
    monkeypatch.setattr(sources, "_read_hub", lambda name: tables.tables_of_rows([row], name))
    record = RECORDS[0] | {"info": RECORDS[0]["info"] | {"post": "P\n\nPOST: Q"}}
    assert read_feedback("trl-lib/tldr").prompts == read_feedback([record]).prompts


def test_axis_records_skip_null_ratings():
    axes = {"overall": 5, "accuracy": None, "coverage": 3, "coherence": 7, "compatible": True}
    record = {"info": RECORDS[0]["info"], "worker": "w", "summary": {"text": " s", "axes": axes}}
    feedback = read_feedback([record])
    assert feedback.axes == ["overall", "coverage", "coherence"]
    np.testing.assert_array_equal(feedback.values, [[5, 3, 7]])


def test_a_broken_record_is_named(tmp_path):
    path = write_rows(tmp_path / "batch.json", [RECORDS[0], RECORDS[1] | {"choice": 2}])
    with pytest.raises(InputError, match=r"batch\.json, line 2: .*choice must be 0 or 1"):
        read_feedback(path)


def test_the_real_files_are_split_again_by_post(shared_data):
    feedback = assign_splits(read_feedback(shared_data / "tldr_openai"), 0.1)
    assert (len(feedback), len(feedback.annotators), len(feedback.prompts)) == (2213, 31, 1006 + 45)
    assert not set(feedback.part(TRAIN).prompt) & set(feedback.part(VALIDATION).prompt)
    assert any("split again" in note for note in feedback.notes)
