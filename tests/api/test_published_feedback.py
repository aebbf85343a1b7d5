"""Commands on feedback as the field publishes it."""

import json
import random
import shutil
from pathlib import Path

import pytest
import transformers

import hetrlhf
from hetrlhf import InputError
from hetrlhf.cli.main import main
from hetrlhf.data import FeedbackDataModule
from hetrlhf.feedback.read import read_feedback
from hetrlhf.modules import SFT
from hetrlhf.runtime.tokens import to_ids
from tests import tiny

pytestmark = pytest.mark.short_chains(fold=60)

FILES = Path(__file__).parents[1] / "feedback" / "files"
CHAT = [{"role": "user", "content": "Plan a trip."}]


def learned(rows):
    feedback = SFT().usable(FeedbackDataModule(rows, validation_share=0).split(responses_only=True))
    return [feedback.responses[item] for item in feedback.items[:, 0]], feedback.notes


@pytest.mark.parametrize(
    ("column", "values", "liked"),
    [
        ("label", [True, False, True], "02"),
        ("rating", [1, 2, 3, 4, 5, None], "34"),
        ("score", [80, 80], "01"),
        ("words", [1, 9], "01"),
    ],
)
def test_sft_learns_only_what_was_liked(column, values, liked):
    rows = [{"prompt": "p", "completion": str(at), column: value} for at, value in enumerate(values)]
    responses, notes = learned(rows)
    assert responses == list(liked)
    assert any(f"Left out {len(values) - len(liked)} records" in note for note in notes) == (liked != "01")


def test_sft_refuses_a_table_of_thumbs_down():
    with pytest.raises(InputError, match="only if its 'label' is at least 1"):
        learned([{"prompt": "p", "completion": text, "label": False} for text in "ab"])


def utterances(people):
    """As PRISM writes them. Odd people like hiking, and even ones the beach."""
    generator = random.Random(people[0])
    return [
        {"user_id": f"user{who}", "conversation_id": f"c{who}-{at}", "turn": 0, "if_chosen": liked}
        | {"user_prompt": f"Plan trip {at % 4}.", "model_response": f"{text} {at}."}
        | {"score": generator.randint(1, 40) + 50 * liked}
        for who in people
        for at in range(16)
        for text, liked in (("Go hiking in the mountains", who % 2 == 1), ("Relax", who % 2 == 0))
    ]


def test_ratings_get_a_verdict_and_add_newcomers(tiny_model, tmp_path):
    results = hetrlhf.compare(utterances(range(8)), tiny_model(), tmp_path)
    assert (results["finding"], results["clusters"]) == ("disagree", 2)
    adapted = hetrlhf.adapt(tmp_path / "best", theirs := utterances([11, 12]))
    for who, sign in (("user11", 1), ("user12", -1)):
        hiking, beach = adapted.score("Plan trip 1.", ["Go hiking in the mountains 3.", "Relax 3."], who)
        assert sign * (hiking - beach) > 0
    assert hetrlhf.evaluate(adapted, theirs)["accuracy"] > 0.7


def test_ratings_that_never_vary_are_refused_before_a_model_loads():
    rows = [{"prompt": f"p{at}", "completion": "x", "label": True, "annotator": "a"} for at in range(4)]
    with pytest.raises(InputError, match="every 'label' is 1"):
        hetrlhf.compare(rows, "no/such-model")


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "run"
    rows = tiny.simulated_rows(labels=3)
    return tiny.fit("pooled", tiny_model(), rows, folder, model__backbone__frozen=1).run_dir


def test_a_layout_in_a_file_serves_a_command(run, tmp_path):
    rows = [{"task": {"texts": ["Relax.", "Go hiking."]}, "votes": [{"s": -2}, {"s": 1}]}]
    layout = "prompt: \"'Plan, now.'\"\nresponse_a: task.texts[0]\nresponse_b: task.texts[1]\n"
    (tmp_path / "layout.yaml").write_text(layout + "choice: votes[].s:-2..2\n")
    written = "prompt='Plan, now.',response_a=task.texts[0],response_b=task.texts[1],choice=votes[].s:-2..2"
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "scores.jsonl"
    expected = hetrlhf.load(run).score("Plan, now.", ["Relax.", "Go hiking."]).tolist()
    for columns in (str(tmp_path / "layout.yaml"), written):
        assert main(["score", str(run), str(data), "--out", str(out), "--columns", columns]) == 0
        found = [json.loads(line)["chosen_reward"] for line in out.read_text().splitlines()]
        assert found == pytest.approx(expected)


def test_questions_keep_their_tool_calls(run):
    [asked] = hetrlhf.ask(run, FILES / "tool-calls.jsonl", "dana", 1)
    again = read_feedback([asked | {"choice": "a"}])
    assert {*again.responses} <= {*read_feedback(FILES / "tool-calls.jsonl").responses}
    assert asked["response_a"][0]["tool_calls"]


def test_template_options_go_with_a_run(tiny_model, tmp_path):
    start = shutil.copytree(tiny_model(language_head=True), tmp_path / "start")
    (start / "chat_template.jinja").write_text("{{ mood | default('plain') }}" + tiny.CHAT_TEMPLATE)
    rows = [{"prompt": CHAT, "chosen": "Relax.", "rejected": "Go.", "split": "train"}]
    options = {"model__backbone__template_options": {"mood": "calm"}}
    sft = tiny.fit("sft", start, rows, tmp_path / "sft", **options).run_dir
    reward = tiny.fit("pooled", sft, rows, tmp_path / "reward").run_dir
    for text in (hetrlhf.load(sft).text, hetrlhf.load(reward).backbone.text):
        [item] = text.encode(read_feedback([{"prompt": CHAT, "response": "Go."}]))
        read = text.tokenizer.decode(to_ids(item.prompt + item.response))
        assert read.startswith("calm<s>user: Plan a trip.</s>assistant: Go.")
    for folder in (sft, reward):
        tokenizer = transformers.AutoTokenizer.from_pretrained(hetrlhf.export(folder, folder / "export"))
        assert tokenizer.apply_chat_template(CHAT, tokenize=False).startswith("calm")
        assert tokenizer.apply_chat_template(CHAT, tokenize=False, mood="wild").startswith("wild")

    def greedy(model, **given):
        return hetrlhf.generate(model, [{"prompt": CHAT}], temperature=0, precision="fp32", **given)

    policy, wild = hetrlhf.load(sft), {"template_options": {"mood": "wild and free"}}
    assert greedy(policy, **wild) == greedy(sft / "model" / "backbone", **wild) != greedy(sft)
    assert greedy(policy) == greedy(sft)
