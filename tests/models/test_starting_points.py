"""Reward checkpoints, adapters and multimodal models, against what transformers and peft make of them."""

import json
import logging

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import hetrlhf
from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.policy import Policy
from hetrlhf.runs.folder import save
from hetrlhf.runs.manifest import source_config
from tests import tiny

PROMPT, RESPONSES = "Plan a trip to Li", ["sbon.", " Stay at a luxury hotel.", ""]
IDS = torch.tensor([[5, 6, 7, 9]])
_SMALL = {"intermediate_size": 48, "pad_token_id": 1}
ENCODERS = {
    "bert": _SMALL,
    "roberta": _SMALL,
    "albert": _SMALL | {"embedding_size": 16},
    "deberta-v2": _SMALL | {"pooler_hidden_size": 32},
    "distilbert": {"hidden_dim": 48, "pad_token_id": 1},
    "modernbert": _SMALL | {"classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 1},
}


def stock_scores(folder, inputs, model=None):
    model = model or transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = torch.cat([model.eval()(torch.tensor([ids])).logits for ids in inputs]).detach()
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def assert_scores(folder, expected, responses=RESPONSES, prompt=PROMPT):
    assert expected.std() > 1e-3
    torch.testing.assert_close(hetrlhf.load(folder).score(prompt, responses), expected, atol=1e-4, rtol=1e-4)


def rendered(folder, prompt=PROMPT):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": r}] for r in RESPONSES]
    return [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]


@pytest.mark.parametrize("architecture", ENCODERS)
def test_an_encoder_keeps_its_head_through_a_saved_run(architecture, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, architecture, ENCODERS[architecture])
    folder = tiny.build(tmp_path / "start", architecture, labels=1 + (architecture == "roberta"))
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 1), ("<s>", 0))
    tokenizer.save_pretrained(folder)
    expected = stock_scores(folder, [tokenizer(PROMPT, text).input_ids for text in RESPONSES[:2]])
    assert_scores(folder, expected, RESPONSES[:2])
    save(hetrlhf.load(folder), tmp_path / "run")
    assert_scores(tmp_path / "run", expected, RESPONSES[:2])


@pytest.mark.parametrize(("architecture", "padding"), [("llama", None), ("gpt2", 1), ("qwen3", 599)])
def test_a_causal_classifier_reads_its_templates_last_token_that_is_not_padding(
    architecture, padding, tiny_model
):
    folder = tiny_model(architecture, labels=1, pad_token_id=padding)
    assert_scores(folder, stock_scores(folder, rendered(folder)))


def test_without_a_template_it_reads_one_text(tmp_path):
    (tiny.build(tmp_path, labels=2) / "chat_template.jinja").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_scores(tmp_path, stock_scores(tmp_path, [tokenizer(PROMPT + r).input_ids for r in RESPONSES]))


def test_a_head_that_is_not_used_is_named(tiny_model, tmp_path, caplog):
    weights = load_file(path := tiny.build(tmp_path) / "model.safetensors")
    save_file(weights | {"v_head.summary.weight": torch.ones(1, 32)}, path)
    for folder, cause in ((tiny_model("bert", labels=3), "3 labels"), (str(tmp_path), "v_head.summary")):
        with caplog.at_level(logging.WARNING):
            assert Backbone(BackboneConfig(folder, 1)).width == 32
        assert cause in caplog.text
    with pytest.raises(InputError, match="cannot serve as a reward"):
        hetrlhf.load(tiny_model("bert", labels=3))


def adapted(model, folder, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_peft_folder_is_merged_into_its_base(architecture, tiny_model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(architecture, language_head=True))
    before = base(IDS).logits
    expected = adapted(base, tmp_path, task_type="CAUSAL_LM")(IDS, output_hidden_states=True)
    assert not torch.allclose(before, expected.logits, atol=1e-2)
    policy = Policy(BackboneConfig(str(tmp_path), lora_rank=2))
    torch.testing.assert_close(policy.model(IDS).logits, expected.logits, atol=1e-4, rtol=1e-4)
    states = Backbone(BackboneConfig(str(tmp_path), 1)).model(IDS).last_hidden_state
    torch.testing.assert_close(states, expected.hidden_states[-1], atol=1e-4, rtol=1e-4)


def test_a_peft_reward_on_a_language_model_keeps_its_head(tiny_model, tmp_path):
    base = tiny_model(language_head=True)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    assert_scores(tmp_path, stock_scores(None, rendered(base), adapted(stock, tmp_path, task_type="SEQ_CLS")))


def test_an_adapter_of_another_model_is_refused(tiny_model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(language_head=True))
    adapted(base, tmp_path, task_type="CAUSAL_LM")
    settings = json.loads((path := tmp_path / "adapter_config.json").read_text())
    other = tiny_model(language_head=True, num_hidden_layers=2)
    path.write_text(json.dumps(settings | {"base_model_name_or_path": other}))
    with pytest.raises(InputError, match="its adapter does not fit"):
        Policy(BackboneConfig(str(tmp_path)))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_lora_run_is_a_starting_point(architecture, tiny_model, tmp_path):
    policy = Policy(BackboneConfig(tiny_model(architecture, language_head=True), 0.5, lora_rank=2))
    for weight in policy.own_weights().values():
        weight.data.normal_(std=0.3)
    save(policy, tmp_path)
    later = Policy(source_config(BackboneConfig(str(tmp_path))))
    torch.testing.assert_close(later.model(IDS).logits, policy.model(IDS).logits, atol=1e-4, rtol=1e-4)


def multimodal_config(kind):
    text = {"vocab_size": 600, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    text |= tiny.ARCHITECTURES["llama"] | {"initializer_range": 0.15, "eos_token_id": 1, "pad_token_id": 599}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        text |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, num_labels=1)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_multimodal_checkpoint_gives_its_text_model(kind, tmp_path):
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(multimodal_config(kind)).eval()
    classifier = transformers.AutoModelForSequenceClassification.from_config(multimodal_config(kind))
    for name, model in (("language", whole), ("reward", classifier)):
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    save(Policy(config := BackboneConfig(str(tmp_path / "language"), 0.5)), tmp_path / "policy")
    policy = hetrlhf.load(tmp_path / "policy")
    [item] = policy.text.encode(feedback := read_feedback([{"prompt": PROMPT, "response": RESPONSES[1]}]))
    ids = torch.frombuffer(bytearray(item.prompt + item.response), dtype=torch.int32).long()[None]
    own, output = len(item.response) // 4, whole(input_ids=ids, output_hidden_states=True)
    expected = output.logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-own:].sum()
    torch.testing.assert_close(policy([item]).sum(), expected, atol=1e-3, rtol=1e-4)
    features = Backbone(config).represent(feedback).features[0]
    torch.testing.assert_close(features, output.hidden_states[-1][0, -2], atol=1e-4, rtol=1e-4)
    save(hetrlhf.load(tmp_path / "reward"), tmp_path / "run")
    assert_scores(tmp_path / "run", stock_scores(None, rendered(tmp_path / "reward"), classifier))
