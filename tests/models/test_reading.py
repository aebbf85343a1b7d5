"""Encoders are given text the way their makers meant."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import hetrlhf
from hetrlhf import InputError
from hetrlhf.api.encoders import backbone_names
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.runtime.tokens import to_ids
from tests import tiny

PROMPT, RESPONSE = "Plan a trip to Oslo.", "Take the train."


def represented(folder, response=RESPONSE, prompt=PROMPT, **settings):
    backbone = Backbone(BackboneConfig(str(folder), **{"frozen": 1} | settings))
    return backbone.represent(read_feedback([{"prompt": prompt, "response": response}]))


@torch.no_grad()
def stock_states(folder, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[0]


@pytest.mark.parametrize("frozen", [1, 0.5])
@pytest.mark.parametrize("pair", ["<s> $A </s> $B:1 </s>:1", "<s> $A </s> </s> $B </s>"])
def test_a_pair_is_encoded_as_transformers_encodes_it(tiny_model, tmp_path, pair, frozen):
    folder = shutil.copytree(tiny_model("bert"), tmp_path / "model")
    tokenizer = tiny.tokenizer(encoder=True)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", pair=pair, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    features = represented(folder, read_prompt=True, pooling="first", frozen=frozen).features[0]
    torch.testing.assert_close(features, stock_states(folder, PROMPT, RESPONSE)[0], atol=1e-4, rtol=1e-4)


def sentence_folder(source, folder, pooling):
    shutil.copytree(source, folder)
    (folder / "1_Pooling").mkdir()
    files = {
        "modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": False} | pooling,
        "sentence_bert_config.json": {"max_seq_length": 32},
        "config_sentence_transformers.json": {
            "prompts": {"query": "query: "},
            "default_prompt_name": "query",
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("architecture", "pooling", "pool"),
    [
        ("bert", {"pooling_mode_cls_token": True}, lambda states: states[0]),
        ("bert", {"pooling_mode": "max"}, lambda states: states.amax(0)),
        ("llama", {"pooling_mode_lasttoken": True}, lambda states: states[-1]),
    ],
)
def test_a_sentence_models_own_settings_hold_in_a_stored_run_too(
    tiny_model, tmp_path, architecture, pooling, pool
):
    folder = sentence_folder(tiny_model(architecture), tmp_path / "model", pooling)
    data = tiny.write_rows(tmp_path / "votes.jsonl", tiny.simulated_rows())
    tiny.fit("pooled", folder, data, tmp_path / "run", model__backbone__frozen=1)
    model = hetrlhf.load(tmp_path / "run")
    representation, _ = model.represent(PROMPT, [RESPONSE])
    for ours, text in ((representation.features, RESPONSE), (representation.prompt, PROMPT)):
        torch.testing.assert_close(
            ours[0], pool(stock_states(folder, "query: " + text)), atol=1e-4, rtol=1e-4
        )
    assert model.backbone.config.max_length == 32


def test_a_pooling_that_is_not_offered_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="it pools by weightedmean"):
        represented(sentence_folder(tiny_model("bert"), tmp_path / "model", {"pooling_mode": "weightedmean"}))


def test_a_long_response_is_the_mean_of_its_pieces(tiny_model):
    folder, tokenizer = tiny_model("bert"), tiny.tokenizer(encoder=True)
    start, end = " Take the train." * 5, " Go hiking."
    size = len(tokenizer(start).input_ids)
    expected = torch.cat([stock_states(folder, piece) for piece in (start, start, end)]).mean(0)
    torch.testing.assert_close(
        represented(folder, 2 * start + end, max_length=size).features[0], expected, atol=1e-4, rtol=1e-4
    )


def test_a_prompts_serial_number_and_chat_form_do_not_change_its_topic(tiny_model):
    prompts = ("Order 7-3?", [{"role": "user", "content": "Order 12-104?"}], "Discuss 7-3?")
    first, same, other = (represented(tiny_model("bert"), prompt=prompt).prompt for prompt in prompts)
    assert torch.allclose(first, same) and not torch.allclose(first, other, atol=1e-2)


def test_the_tokenizer_may_be_another_models(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*"))
    with pytest.raises(InputError, match="cannot be loaded"):
        represented(folder)
    torch.testing.assert_close(
        represented(folder, tokenizer=tiny_model()).features, represented(tiny_model()).features
    )


def test_a_frozen_cross_encoder_reads_the_two_together(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("bert"), tmp_path / "model")
    transformers.AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    assert not torch.allclose(represented(folder).features, represented(folder, prompt="Other.").features)


def test_a_revision_is_loaded_and_its_commit_is_recorded(tiny_model, tmp_path):
    """From a made-up hub cache, offline."""
    repository, commits = tmp_path / "hub/models--made--up", {"main": "a" * 40, "old": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate(commits.items()):
        shutil.copytree(tiny_model(seed=seed), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    data = tiny.write_rows(tmp_path / "votes.jsonl", tiny.simulated_rows())
    options = {"model.backbone.name": "made/up", "model.backbone.revision": "old", "model.backbone.frozen": 1}
    options |= {"data.path": data, "run_dir": tmp_path / "run", "trainer.precision": "32-true"}
    command = [sys.executable, "-m", "hetrlhf", "fit", "--config", "conf/reward/pooled.yaml"]
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [*command, *(f"--{name}={value}" for name, value in options.items())], env=offline, check=True
    )
    model = hetrlhf.load(tmp_path / "run")
    assert model.backbone.revision == commits["old"]
    torch.testing.assert_close(
        model.represent(PROMPT, [RESPONSE])[0].features, represented(tiny_model(seed=1)).features
    )


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_lower_layers_are_the_means_of_the_models_own_hidden_states(tiny_model, architecture, empty_cache):
    folder, texts = tiny_model(architecture), ["Go hiking in the mountains.", "Relax."]
    feedback = read_feedback([{"prompt": "Plan a trip.", "response": text} for text in texts])
    backbone, stock = (
        Backbone(BackboneConfig(folder, 1, depths=3)),
        transformers.AutoModel.from_pretrained(folder),
    )
    expected = []
    for item in backbone.text.encode(feedback):
        response = to_ids(item.response).tolist()
        ids = torch.tensor([response if architecture == "bert" else to_ids(item.prompt).tolist() + response])
        states = torch.cat(stock(ids, output_hidden_states=True).hidden_states)[[1, 3], -len(response) :]
        expected.append(torch.nn.functional.layer_norm(states, (32,)).mean(1))
    top = Backbone(BackboneConfig(folder, 1)).represent(feedback).features
    for found in (backbone.represent(feedback), backbone.represent(feedback)):  # computed, and then cached
        torch.testing.assert_close(found.lower, torch.stack(expected), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(found.features, top)


def test_several_backbones_are_read_together_and_saved_with_the_run(tiny_model, tmp_path):
    """The first one's weights are zero, so only the second can tell texts of equal length apart."""
    blind, seeing = tiny_model("bert", initializer_range=0.0), tiny_model("bert", hidden_size=16)
    rows = [
        {
            "prompt": f"Question {at}",
            "chosen": f"{at} good",
            "rejected": f"{at} evil",
            "split": "train" if at < 40 else "test",
        }
        for at in range(10, 60)
    ]
    settings = {"model__backbone__frozen": 1, "model__backbone__also": [seeing]}
    assert tiny.fit("pooled", blind, rows, tmp_path, **settings).metrics["test"]["accuracy"] > 0.9
    model, feedback = hetrlhf.load(tmp_path), read_feedback(rows)
    alone, both = (
        Backbone(BackboneConfig(seeing, 1, depths=3)).represent(feedback),
        model.backbone.represent(feedback),
    )
    torch.testing.assert_close(both.others, torch.cat([alone.features[:, None], alone.lower], 1))
    assert hetrlhf.evaluate(model, rows)["accuracy"] > 0.9
    assert backbone_names(f"{blind}, {seeing}") == [blind, seeing]


def test_a_fine_tuned_encoder_ends_with_a_head_that_reads_length(tiny_model, tmp_path):
    rows = [
        {"prompt": f"Question {at}", "chosen": "so " * (at % 7 + 2), "rejected": "so " * (at % 7 + 1)}
        for at in range(60)
    ]
    metrics = tiny.fit("pooled", tiny_model("bert"), rows, tmp_path).metrics
    assert metrics["head"]["kept"] == "pooled" and metrics["validation"]["accuracy"] == 1
