import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import hetrlhf
from hetrlhf import InputError
from hetrlhf.cli.main import main
from hetrlhf.feedback.read import read_feedback
from tests import tiny
from tests.tiny import fit, simulated_rows, write_rows

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Plan a trip."}]
TEXTS = [
    ("Plan a trip.", " Take the train."),
    ("Plan a trip to Li", "sbon."),  # one token would span the two
    ("Plan </s> a trip.", " Travel alone.</s>"),
    ("Plan a trip.", ""),
    ("", "Travel alone."),
    (CHAT, " Rent a sports car."),
]
DATED_TEMPLATE = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE
PLAIN = {"model__estimator": "plain", "model__optimizer__learning_rate": 1e-2}
REWARDS = {
    "pooled": ("pooled", "llama", None, {}),
    "annotator": ("shared", "gptj", "simulated-002", {"model__projection": 3, "model__bound": 0.2}),
    "cluster": ("clustered", "gpt_neox", "1", {"model__backbone__lora_rank": 2}),
    "frozen": ("pooled", "qwen3", None, {"model__backbone__frozen": 1, "model__backbone__pooling": "last"}),
    "promptless": ("pooled", "llama", None, {"model__backbone__read_prompt": False}),
    "bf16": ("pooled", "llama", None, {"trainer__precision": "bf16-mixed"}),
}
POLICIES = {
    "tied": ("sft", "llama", None, {"model__backbone__frozen": 0}),
    "bf16": ("dpo", "gpt_neox", None, {"trainer__precision": "bf16-mixed"}),
    "cluster": ("cluster_dpo", "gpt2", "1", {}),
}
# Runs each card's own code in the card's folder, where hetrlhf cannot be imported, and then a call.
FOLLOW_CARDS = """
import contextlib, json, os, re, sys
sys.modules["hetrlhf"] = None
found = []
for folder in sys.argv[2:]:
    os.chdir(folder)
    names = {}
    with contextlib.redirect_stdout(sys.stderr):
        exec(re.search("```python\\n(.*?)```", open("README.md").read(), re.S)[1], names)
    found.append(eval(sys.argv[1], names))
print(json.dumps(found))
"""


def follow_cards(call, folders):
    return json.loads(subprocess.check_output([sys.executable, "-c", FOLLOW_CARDS, call, *folders]))


def without_template_or_bos(folder):
    """As base models of the Pythia and SmolLM families are."""
    (folder / "chat_template.jinja").unlink()
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))


@pytest.fixture(scope="module")
def votes(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "votes.jsonl", simulated_rows(labels=4))


@pytest.fixture(scope="module")
def rewards(tiny_model, votes, tmp_path_factory):
    """For each case: our scores of TEXTS, and the exported folder."""
    folder, runs = tmp_path_factory.mktemp("rewards"), {}
    for name, (config, architecture, member, settings) in REWARDS.items():
        runs[name] = member
        start = shutil.copytree(tiny_model(architecture), folder / f"{name}_start")
        (start / "chat_template.jinja").write_text(DATED_TEMPLATE + "\n")
        fit(config, start, votes, folder / name, **PLAIN | settings)
    untemplated = tiny.build(folder / "backbone", "gpt2", vocab_size=640)
    (untemplated / "chat_template.jinja").unlink()
    ratings = [{"prompt": "p", "response": "x" * n, "size": 50 + n, "odd": n % 2} for n in range(12)]
    fit("axes", untemplated, write_rows(folder / "ratings.jsonl", ratings), folder / "axis")
    exported = {}
    for name, member in (runs | {"axis": "size"}).items():
        model = hetrlhf.load(folder / name)
        scores = [model.score_members(p, [r])[0, model.member_index(member)].item() for p, r in TEXTS]
        exported[name] = scores, hetrlhf.export(folder / name, folder / name / "export", member=member)
    return exported


def test_a_fresh_process_that_follows_a_rewards_card_gets_our_scores(rewards):
    found = follow_cards(f"[reward(*text) for text in {TEXTS}]", [folder for _, folder in rewards.values()])
    for (name, (ours, _)), theirs in zip(rewards.items(), found, strict=True):
        assert max(ours) - min(ours) > 1e-2, name
        assert theirs == pytest.approx(ours, abs=1e-4, rel=0), name


@pytest.mark.parametrize("name", ["pooled", "axis"])
def test_a_padded_batch_of_joined_or_templated_texts_scores_as_we_do(rewards, name):
    """This is how TRL feeds a classifier."""
    ours, folder = rewards[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert model.config.pad_token_id == tokenizer.pad_token_id != tokenizer.eos_token_id
    assert (model.config.num_labels, model.config.problem_type) == (1, "regression")
    chat = tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": TEXTS[-1][1]}])
    batch = tokenizer.pad({"input_ids": [tokenizer("".join(TEXTS[0])).input_ids, chat["input_ids"]]})
    scores = model(**batch.convert_to_tensors("pt")).logits[:, 0] + model.config.reward_offset
    torch.testing.assert_close(scores, torch.tensor([ours[0], ours[-1]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "architecture", "settings", "message"),
    [
        ("shared", "llama", {}, "not linear.*reward_function.*estimator plain"),
        (
            "pooled",
            "llama",
            PLAIN | {"model__backbone__frozen": 1},
            "averages.*reward_function.*pooling last",
        ),
        (
            "pooled",
            "bert",
            {"model__backbone__pooling": "last", "model__estimator": "plain"},
            "encoder.*reward_function",
        ),
        ("pooled", "mamba", {}, "no linear classifier for mamba.*reward_function"),
        ("shared", "llama", PLAIN, "name one of the run's 4 members"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(
    config, architecture, settings, message, tiny_model, votes, tmp_path, capsys
):
    fit(config, tiny_model(architecture), votes, tmp_path / "run", **settings)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_an_export_is_never_overwritten(rewards):
    folder = rewards["pooled"][1]
    with pytest.raises(InputError, match="already exists"):
        hetrlhf.export(folder.parent, folder)


def test_a_members_name_stays_text_in_the_card(tiny_model, tmp_path):
    name = "`<b>x</b>`\n```python\nprint(1)\n```"
    rows = [row | {"annotator": name} for row in simulated_rows(annotators=1, labels=4)]
    fit("shared", tiny_model(), write_rows(tmp_path / "votes.jsonl", rows), tmp_path / "run", **PLAIN)
    card = (hetrlhf.export(tmp_path / "run", tmp_path / "export") / "README.md").read_text()
    assert card.count("```") == 2
    assert json.loads('"' + re.search("the annotator `([^`]*)`", card)[1] + '"') == name


def test_a_fresh_process_that_follows_a_policys_card_gets_our_probabilities_and_text(
    tiny_model, votes, tmp_path
):
    expected, folders = [], []
    for name, (config, architecture, member, settings) in POLICIES.items():
        start = tiny.build(
            tmp_path / name, architecture, language_head=True, tie_word_embeddings=name != "bf16"
        )
        if name == "bf16":
            without_template_or_bos(start)
        else:
            (start / "chat_template.jinja").write_text(DATED_TEMPLATE)
        transformers.GenerationConfig(repetition_penalty=5.0).save_pretrained(start)
        run = fit(
            config, start, votes, start / "run", model__optimizer__learning_rate=3e-3, **settings
        ).run_dir
        policy = hetrlhf.load(run)
        items = policy.text.encode(read_feedback([{"prompt": p, "response": r} for p, r in TEXTS]))
        ours = policy(items, int(member or 0)).sum((1, 2))
        assert (ours - policy(items, -1).sum((1, 2))).abs().max() > 0.05, (
            "it should differ from its reference"
        )
        greedy = hetrlhf.generate(policy, [{"prompt": CHAT}], member=member, temperature=0, max_new_tokens=16)
        for form in ([], ["--adapter"]):
            folders.append(start / f"export{len(form)}")
            naming = ["--member", member] if member else []
            assert main(["export", str(run), "--out", str(folders[-1]), *naming, *form]) == 0
            assert (folders[-1] / "adapter_config.json").exists() == bool(form)
            expected.append([pytest.approx(ours.tolist(), abs=1e-4, rel=0), greedy[0]["response"]])
    call = f"[log_probability(*text) for text in {TEXTS}], respond({CHAT}, do_sample=False)"
    assert follow_cards(call, folders) == expected

    # transformers finds an adapter's base by itself, and the export samples the full softmax.
    merged, adapted = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in folders[-2:])
    torch.testing.assert_close(*(model(torch.tensor([[5, 6, 7]])).logits for model in (merged, adapted)))
    assert (merged.generation_config.do_sample, merged.generation_config.top_k) == (True, 0)
