"""Published layouts, and those that users describe in `columns`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.reading.tables import LAYOUTS, World, write, write_csv
from hetrlhf import InputError
from hetrlhf.analysis.attributes import read_attributes
from hetrlhf.feedback.io import formats
from hetrlhf.feedback.rankings import implied_rankings
from hetrlhf.feedback.read import read_feedback
from tests.tiny import write_rows

FILES = Path(__file__).parent / "files"


def judgments(feedback):
    """Each record's annotator, responses and values."""
    names = [*feedback.annotators, None]
    return [
        (
            names[who],
            *(feedback.responses[at] for at in items if at >= 0),
            *values[~np.isnan(values)].tolist(),
        )
        for who, items, values in zip(feedback.annotator, feedback.items, feedback.values, strict=True)
    ]


def assert_same(found, expected):
    for name in ("kind", "prompts", "responses", "annotators", "axes"):
        assert getattr(found, name) == getattr(expected, name)
    for name in ("item_prompt", "prompt", "annotator", "items", "values", "split", "sided"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)


def said(feedback):
    return " ".join(feedback.notes)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_what_its_plain_table_gives(name, tmp_path, monkeypatch):
    published, plain, columns = write(name, 48, tmp_path)
    expected = read_feedback(plain, columns)
    monkeypatch.setattr(formats, "_BLOCK_CHARACTERS", 3000)
    assert_same(found := read_feedback(published), expected)
    assert "Recognised" in said(found) or name == "hh_rlhf"


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"polis"}))
def test_a_layout_survives_pandas(name, tmp_path):
    rows = LAYOUTS[name](World(16))[0]
    table = pd.DataFrame(rows).drop(columns="metadata", errors="ignore")
    table.to_csv(tmp_path / "a.csv")
    table.to_parquet(tmp_path / "a.parquet")
    (arrays := pd.read_parquet(tmp_path / "a.parquet")).to_csv(tmp_path / "arrays.csv")
    for source in (tmp_path / "a.csv", tmp_path / "a.parquet", arrays, tmp_path / "arrays.csv"):
        assert_same(read_feedback(source), read_feedback(rows))


CHERRY, SEVEN = ("A cherry.", "A lime."), ("Seven.", "Nine.")
WINTER, WREN = ("Winter.", "July."), ("A wren.", "A trout.")
SAMPLES = {
    "arena.jsonl": [("u0", *CHERRY, 1), ("u1", *SEVEN, 0), ("u0", *WINTER, 0.5), ("u1", *WREN, 0.5)],
    "multipref.jsonl": [
        ("w1", *CHERRY, 1),
        ("w2", *CHERRY, 0.5),
        ("e1", *CHERRY, 0.75),
        ("e2", *CHERRY, 0.25),
    ],
    "prism-utterances.jsonl": [("user0", "A wren.", 92), ("user0", "A bat.", 35), ("user0", "A trout.", 4)],
    "one-of-four.jsonl": [("7", "July.", "Winter.", "Summer.", "Noon.", 2, 1, 2, 2)],
    "label-studio.json": [("10", *SEVEN, 1), ("11", *SEVEN, 0)],
    "twin-replies.csv": [("u1", *SEVEN, 1, 2), ("u2", *SEVEN, 1, 2)],
    "thumbs.jsonl": [
        (None, text, 1 - at) for two in (CHERRY, SEVEN, WINTER, WREN) for at, text in enumerate(two)
    ],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples(name):
    assert judgments(read_feedback(FILES / name)) == SAMPLES[name]


def test_a_cancelled_annotation_is_counted():
    assert "Left out 1 rows: they were cancelled." in read_feedback(FILES / "label-studio.json").notes


def test_one_of_four_implies_no_ties():
    pairs = read_feedback(FILES / "one-of-four.jsonl").pairs()
    expected = [("7", "July.", "Winter.", 0), ("7", "Winter.", "Summer.", 1), ("7", "Winter.", "Noon.", 1)]
    assert judgments(pairs) == expected


def test_two_choices_on_one_prompt_stay_apart_and_no_choice_is_counted():
    row = json.loads((FILES / "one-of-four.jsonl").read_text())
    rows = [row | {"first_turn_preferred_response": best} for best in ("response_a", None, "response_d")]
    feedback = read_feedback(rows)
    assert feedback.values.tolist() == [[1, 2, 2, 2], [2, 2, 2, 1]]
    assert "Left out 1 records that prefer no response." in feedback.notes
    with pytest.raises(InputError, match="row 1: 'picked' must name one of the columns"):
        read_feedback([row | {"first_turn_preferred_response": "response_e"}])


def test_numbers_are_choices_only_once_their_scale_is_given():
    with pytest.raises(
        InputError, match=r"line 2: .*choice=preference_strength:-3\.\.3 if -3 is a clear win"
    ):
        read_feedback(FILES / "strength.csv")
    feedback = read_feedback(FILES / "strength.csv", {"choice": "preference_strength:-3..3"})
    np.testing.assert_allclose(feedback.values[:, 0], [1, 2 / 3, 1 / 2, 1 / 6])
    with pytest.raises(InputError, match=r"line 2: 'choice' must be one of -2\.\.2, not '-3'"):
        read_feedback(FILES / "strength.csv", {"choice": "preference_strength:-2..2"})
    rows = [{"prompt": "p", "response_a": "x", "response_b": "y", "choice": side} for side in (0, 1)]
    with pytest.raises(InputError, match=r"choice=choice:0\.\.1 if 0 .* choice=choice:1\.\.0 if 1"):
        read_feedback(rows)
    assert read_feedback(rows, {"choice": "choice:0..1"}).values.tolist() == [[1], [0]]


def test_words_that_are_choices():
    words = {
        "Left": 1,
        "right": 0,
        "model_a": 1,
        "Response 2": 0,
        "B is slightly better": 0.25,
        "both_bad": 0.5,
    }
    rows = [{"prompt": "p", "answer1": "x", "answer2": "y", "winner": word} for word in words]
    assert read_feedback(rows).values[:, 0].tolist() == list(words.values())
    rows = [{"prompt": "p", "response_0": "x", "response_1": "y", "choice": "response_1"}]
    assert read_feedback(rows, {"response_a": "response_0", "response_b": "response_1"}).values == 0


VOTES = [{"by": {"name": "ann"}, "says": "first"}, {"by": {"name": "bob"}, "says": "pass"}, {"says": "Other"}]
NESTED = [{"task": {"q": "p", "texts": ["x", "y"]}, "votes": votes} for votes in (VOTES, [])]
OWN = {"prompt": "task.q", "response_a": "task.texts[0]", "response_b": "task.texts[-1]"}
OWN |= {"annotator": "votes[].by.name", "choice": "votes[].says:first=a|other=0.2|*=skip"}


def test_a_users_own_nested_layout():
    feedback = read_feedback(NESTED, OWN)
    assert judgments(feedback) == [("ann", "x", "y", 1), (None, "x", "y", 0.2)]
    assert "1 rows: they hold no judgment" in said(feedback) and "1 rows: their 'choice' is" in said(feedback)


def test_a_users_own_wide_layouts():
    row = {"one": "x", "two": "y", "best": "two", "scores": [3, 5], "texts": ["x", "y"], "Took (s): 1.5": "7"}
    columns = {
        "prompt": "'Pick: 1+1.'",
        "response": "one+two",
        "picked": "best",
        "annotator": "Took (s): 1.5",
    }
    assert judgments(feedback := read_feedback([row], columns)) == [("7", "x", "y", 2, 1)]
    assert feedback.prompts == ["Pick: 1+1."]
    columns = {"prompt": "best", "response": "texts[]", "style": "scores[]"}
    assert judgments(read_feedback([row], columns, axes=["style"])) == [(None, "x", 3), (None, "y", 5)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": "task.question"}, r"row 1: 'task' has no field 'question' \(found: q, texts\)"),
        ({"prompt": "tsak.q"}, "missing column 'tsak.q'"),
        ({"prompt": "task.q.text"}, "row 1: 'task.q' must be an object"),
        ({"prompt": "task.texts[]"}, "row 1: 'task.texts' and 'votes' must be lists of the same length"),
        ({"choice": "votes[].says:first"}, "'first' is neither THEIRS=OURS nor a scale"),
        ({"choice": "votes[].says:first=a"}, "row 1: 'choice' must be one of first=a, not 'pass'"),
    ],
)
def test_a_layout_that_does_not_fit_says_why(change, message):
    with pytest.raises(InputError, match=message):
        read_feedback(NESTED, OWN | change)


def test_an_arena_battle_of_several_turns_in_lists(tmp_path):
    row = {"prompt": '["Hi", "More"]', "response_a": '["x", "x2"]', "response_b": '["y", null]'}
    row |= {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}
    feedback = read_feedback(write_csv(tmp_path / "train.csv", [row], list(row)))
    assert feedback.prompts == [(("user", "Hi"),)] and feedback.values == 0
    assert [[m["content"] for m in r.messages] for r in feedback.responses] == [
        ["x", "More", "x2"],
        ["y", "More", ""],
    ]


def test_prism_in_any_order_with_its_survey(tmp_path):
    rows, plain = LAYOUTS["prism_utterances"](World(16))
    write_rows(tmp_path / "utterances.jsonl", rows[::-1])
    write_rows(tmp_path / "conversations.jsonl", LAYOUTS["prism_conversations"](World(16))[0])
    survey = write_rows(
        tmp_path / "survey.jsonl", [{"user_id": rows[0]["user_id"], "religion": {"simplified": "None"}}]
    )
    assert_same(read_feedback(tmp_path), read_feedback(plain[::-1]))
    assert read_attributes(survey, [rows[0]["user_id"]]).columns == {"religion.simplified": ["None"]}


def task(data, *results, **more):
    results = [{"from_name": name, "type": "any", "value": value} for name, value in results]
    return {"id": 1, "data": data, "annotations": [{"completed_by": {"id": 3}, "result": results}], **more}


def test_label_studios_other_controls():
    pair, note = {"question": "p", "text1": "x", "text2": "y"}, ("why", {"text": ["Because."]})
    chosen = task(pair, ("better", {"choices": ["Text 2"]}), ("sure", {"rating": 4}), note)
    assert judgments(feedback := read_feedback([chosen, task(pair, note)])) == [("3", "x", "y", 0)]
    assert "1 rows: they hold no answer" in said(feedback) and "choice=better" in said(feedback)
    twice = task(pair, ("safer", {"selected": "left"}), ("kinder", {"selected": "right"}))
    with pytest.raises(InputError, match="give choice=safer or choice=kinder"):
        read_feedback([twice])
    assert read_feedback([twice], {"choice": "kinder"}).values == 0
    rated = read_feedback([task({"prompt": "p", "answer": "x", "length": 9}, ("stars", {"rating": 4}), note)])
    assert (rated.axes, judgments(rated)) == (["stars"], [("3", "x", 4)])
    items = {"prompt": "p", "items": [{"id": "m1", "body": "x"}, {"id": "m2", "body": "y"}]}
    ranked = read_feedback([task(items, ("rank", {"ranker": {"rank": ["m2", "m1"]}}))])
    assert judgments(ranked) == [("3", "y", "x", 1, 2)]
    odd = task({"q": "p", "mine": "x", "yours": "y"}, ("pw", {"selected": "left"}))
    with pytest.raises(InputError, match=r"which fields hold the responses.*q, mine, yours"):
        read_feedback([odd])
    assert read_feedback([odd], {"prompt": "q", "response_a": "mine", "response_b": "data.yours"}).values == 1


def test_label_studios_flat_exports(tmp_path):
    row = {"annotation_id": 1, "annotator": 3, "lead_time": 2.5, "text1": "x", "text2": "y"}
    rows = [row | {"pw": [{"selected": "right"}]}, row | {"pw": None}]
    written = [each | {"pw": each["pw"] and json.dumps(each["pw"])} for each in rows]
    for source in (rows, write_csv(tmp_path / "a.csv", written, list(rows[0]))):
        assert judgments(read_feedback(source)) == [("3", "x", "y", 0)]


def test_argillas_rankings_ratings_and_drafts():
    fields = {"instruction": "p", "reply-1": "x", "reply-2": "y"}
    nested = {"fields": fields, "responses": {"order": [{"user_id": "u", "value": ["reply-2", "reply-1"]}]}}
    assert judgments(read_feedback([nested])) == [("u", "y", "x", 1, 2)]
    value = {"rank": [2, 1], "value": ["reply-1", "reply-2"]}
    answers = [
        {"user_id": who, "value": value, "status": s} for who, s in (("u", "submitted"), ("v", "draft"))
    ]
    feedback = read_feedback([fields | {"order": answers, "order-suggestion": None, "external_id": None}])
    assert judgments(feedback) == [("u", "x", "y", 2, 1)] and "1 rows: they are drafts" in said(feedback)
    flat = {"prompt": "p", "response": "x", "style.responses": [4, 2], "style.responses.users": ["u", "v"]}
    flat |= {"facts.responses": [1], "facts.responses.users": ["v"], "style.suggestion": 3}
    feedback = read_feedback([flat])
    assert (feedback.axes, judgments(feedback)) == (["style", "facts"], [("u", "x", 4), ("v", "x", 2, 1)])


@pytest.mark.parametrize("agree", [1, -1])
def test_a_polis_export(tmp_path, agree):
    comments = (
        "comment-id,agrees,disagrees,moderated,comment-body\n0,2,0,1,Parks.\n1,0,1,0,Roads.\n2,1,0,-1,Spam\n"
    )
    (tmp_path / "comments.csv").write_text(comments)
    (tmp_path / "summary.csv").write_text("topic,Our town\nvoters,2\n")
    (tmp_path / "stats-history.csv").write_text("n-votes\n1\n")
    matrix = f"participant,group-id,n-votes,0,1,2\n5,0,3,{agree},{-agree},{agree}\n6,,2,{agree},0,\n"
    (tmp_path / "participants-votes.csv").write_text(matrix)
    expected = [("5", "Parks.", 1), ("5", "Roads.", 0), ("6", "Parks.", 1)]
    assert judgments(read_feedback(tmp_path)) == expected
    votes = [
        (9, 0, 5, agree),
        (1, 0, 5, -agree),
        (2, 1, 5, -agree),
        (3, 2, 5, agree),
        (4, 0, 6, agree),
        (5, 1, 6, 0),
    ]
    lines = ["timestamp,comment-id,voter-id,vote", *(",".join(map(str, vote)) for vote in votes)]
    (tmp_path / "votes.csv").write_text("\n".join(lines))
    feedback = read_feedback(tmp_path / "votes.csv")
    assert (feedback.prompts, judgments(feedback)) == (["Our town"], expected)
    assert all(words in said(feedback) for words in ("are passes", "moderated out", "changed that vote"))


def test_ratings_imply_rankings_in_which_equal_votes_are_not_ties():
    def implied(*ratings):
        rows = [{"prompt": "p", "response": r, "rating": x} for r, x in zip("xyz", ratings, strict=True)]
        return [each[1:] for each in judgments(implied_rankings(read_feedback(rows)).pairs())]

    assert implied(1, 0, 1) == [("x", "y", 1), ("y", "z", 0)]
    assert implied(4, 4, 5) == [("x", "y", 0.5), ("x", "z", 0), ("y", "z", 0)]
    assert implied(2, None, 9) == [("x", "z", 0)]
    with pytest.raises(InputError, match="rating=style"):
        implied_rankings(read_feedback([{"prompt": "p", "response": "x", "style": 1, "facts": 2}]))


@pytest.mark.parametrize("labels", [(True, False), ("TRUE", "False"), (1, 0), ("up", "down")])
def test_reading_responses_only_keeps_what_was_liked(labels):
    rows = [{"prompt": "p", "completion": str(at), "label": label} for at, label in enumerate(labels)]
    feedback = read_feedback(rows, responses_only=True)
    assert (feedback.kind, feedback.liked.tolist()) == ("demonstrations", [True, False])
    assert feedback.select(np.array([1])).liked.tolist() == [False]
    assert read_feedback(rows, {"label": ""}, responses_only=True).liked is None


def test_features_follow_a_layouts_rows():
    rows = [row | {"size": len(row["model_response"])} for row in LAYOUTS["prism_utterances"](World(16))[0]]
    feedback = read_feedback(rows, features=["size"])
    assert feedback.axes == ["score"]
    assert feedback.features["size"][:, 0].tolist() == list(map(len, feedback.responses))


def test_helpsteers_marked_turns_and_its_lists_of_every_raters_numbers():
    prompt = "Hi.\n<extra_id_1>Assistant\nHello.\n<extra_id_1>User\nPlan a trip."
    numbers = dict.fromkeys(("correctness", "coherence", "complexity", "verbosity"), (4, 4, 3))
    row = {"prompt": prompt, "response": "Go.", "helpfulness": [3, 1, 2]} | {
        n: [*v] for n, v in numbers.items()
    }
    feedback = read_feedback([row])
    assert feedback.prompts == [(("user", "Hi."), ("assistant", "Hello."), ("user", "Plan a trip."))]
    assert feedback.values[:, feedback.axes.index("helpfulness")].tolist() == [3, 1, 2]


def test_a_polis_comment_may_end_in_a_line_break(tmp_path):
    header = "timestamp,datetime,comment-id,author-id,agrees,disagrees,moderated,comment-body\n"
    (tmp_path / "comments.csv").write_text(
        f'{header}9,Wed Jun 18,0,0,1,0,1,"Raise it.\n"\n9,Wed,1,0,0,1,1,No.\n'
    )
    (tmp_path / "votes.csv").write_text(
        "timestamp,datetime,comment-id,voter-id,vote\n1,d,0,7,1\n2,d,1,7,-1\n"
    )
    assert read_feedback(tmp_path).responses == ["Raise it.\n", "No."]
