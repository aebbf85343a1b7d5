"""A turn's tokens are those of the template's own rendering, for every template that TRL ships."""

import copy
import importlib.util
import json
import re
from pathlib import Path

import pytest

from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy.text import PolicyText
from hetrlhf.runs.export_text import chat_template
from hetrlhf.runtime.chat import undated
from hetrlhf.runtime.tokens import TextEncoder, to_ids
from tests import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: undated(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.glob("*.jinja"))}
TOKENIZER = tiny.tokenizer()
MARKS = r"<\|[\w▁]+\|>|<\uff5c[\w▁]+\uff5c>|<(?:start|end)_of_\w+>|<turn\|>|<\|\w+>|\[/?INST\]|</assistant>"
TOKENIZER.add_tokens(sorted({*re.findall(MARKS, "".join(TEMPLATES.values()))}), special_tokens=True)
TOKENIZER.add_tokens(["<think>", "</think>", "\n\n"])

ASKED = [{"role": "user", "content": "Plan a trip."}]
EARLIER = [*ASKED, {"role": "assistant", "content": "Where to?"}, {"role": "user", "content": "Oslo."}]
REPLIES = [
    {"content": "Take the train."},
    {"content": "<think>\nCheck it.\n</think>\n\nTake the train."},
    {"content": "Take the train.", "reasoning_content": "Check it.", "thinking": "Check it."},
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": PARAMETERS}}
    for name in ("forecast", "book_hotel", "never_called")
]


def call(name):
    function = {"name": name, "arguments": {"city": "Oslo"}}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call12345", "type": "function", "function": function}],
    }


def encoders(name, tokenizer=TOKENIZER, **settings):
    tokenizer.chat_template = TEMPLATES.get(name, name)
    reward = TextEncoder(tokenizer, 9999, causal=True, read_prompt=True, **settings)
    return reward, PolicyText(tokenizer, BackboneConfig(max_length=9999, cache_gb=0, **settings), None)


def own_rendering(messages, **options):
    if re.match(r"idefics|llava|smolvlm(?!_v2)", options.pop("name", "")):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return TOKENIZER.apply_chat_template(messages, tokenize=False, **options)


def ids(text):
    return TOKENIZER(text, add_special_tokens=False).input_ids


def text(tokens):
    return TOKENIZER.decode(to_ids(tokens))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template(name):
    reward, policy = encoders(name)
    chats = [[*prompt, {"role": "assistant"} | reply] for prompt in (ASKED, EARLIER) for reply in REPLIES]
    feedback = read_feedback([{"messages": messages} for messages in chats])
    for messages, scored, trained in zip(
        chats, reward.encode(feedback), policy.encode(feedback), strict=True
    ):
        expected = ids(own_rendering(messages, name=name))
        found = to_ids(trained.prompt + trained.response).tolist()
        # A template that ends a turn with no token of its own gets EOS.
        assert found == expected[: len(found)] or found == [*expected, TOKENIZER.eos_token_id]
        assert policy.finished(trained.response) and "Take the train." in text(trained.response)
        assert messages[-2]["content"] in text(trained.prompt)
        assert scored.prompt == trained.prompt and trained.response.startswith(scored.response)
        assert text(scored.response).endswith("Take the train.")
    exported = own_rendering(chats[3], name=name, chat_template=chat_template(reward, ""))
    assert ids(exported) == to_ids(b"".join(reward.encode(feedback)[3][:2])).tolist()

    row = {"tools": TOOLS, "prompt": ASKED, "chosen": [call("forecast")], "rejected": [call("book_hotel")]}
    answered = [*ASKED, call("forecast"), {"role": "tool", "content": "Rain.", "tool_call_id": "call12345"}]
    feedback = read_feedback([row, row | {"prompt": answered, "chosen": "Yes.", "rejected": "No."}])
    for encoder in (reward, policy):
        chosen, rejected, later, _ = encoder.encode(feedback)
        assert "forecast" in text(chosen.response) and "book_hotel" in text(rejected.response)
        assert "never_called" in text(chosen.prompt) and "Plan a trip." not in text(chosen.response)
        assert "Rain." in text(later.prompt) and "Yes." in text(later.response)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gptoss", "llama3_1", "mistral_nemo", "gemma4"])
def test_a_call_is_written_as_the_template_writes_it(name):
    _, policy = encoders(name)
    [item] = policy.encode(read_feedback([{"tools": TOOLS, "prompt": ASKED, "response": [call("forecast")]}]))
    assert (
        text(item.prompt + item.response) == own_rendering([*ASKED, call("forecast")], tools=TOOLS).rstrip()
    )


def learned(policy, later):
    """What counts of a dialogue that parts from another at its first reply."""
    row = {"prompt": ASKED, "chosen": later, "rejected": [{"role": "assistant", "content": "No."}]}
    item = policy.encode(read_feedback([row]))[0]
    return TOKENIZER.decode(to_ids(item.response)[item.own()])


DIALOGUE = [
    {"role": "assistant", "content": "Where to?"},
    {"role": "user", "content": " Lisbon, says the user. "},
    call("forecast"),
    {"role": "tool", "content": "Rain, says the tool.", "tool_call_id": "call12345"},
    {"role": "assistant", "content": "Where to?"},
    {"role": "user", "content": "Where to? says the user"},
    {"role": "assistant", "content": "Take the train."},
]


@pytest.mark.parametrize("name", [None, *(name for name in TEMPLATES if "_training" not in name)])
def test_only_the_assistants_turns_are_learned(name):
    own = learned(encoders(name)[1], DIALOGUE)
    assert own.count("Where to?") == 2 and all(word in own for word in ("forecast", "Oslo", "the train."))
    assert not re.search("says|Lisbon|Rain|INST", own)


def test_the_end_of_each_turn_is_learned_and_its_header_is_not():
    turns = [*DIALOGUE[:2], DIALOGUE[-1]]
    assert learned(encoders("qwen2_5")[1], turns) == "Where to?<|im_end|>Take the train.<|im_end|>"
    assert learned(encoders("llama3")[1], turns) == "Where to?<|eot_id|>Take the train.<|eot_id|>"
    assert learned(encoders(None)[1], turns) == f"Where to? Take the train.{TOKENIZER.eos_token}"


def test_without_a_template_calls_and_tools_are_text():
    reward, _ = encoders(None)
    [item] = reward.encode(read_feedback([{"tools": TOOLS, "prompt": ASKED, "response": [call("forecast")]}]))
    assert "never_called" in text(item.prompt)
    assert json.dumps(call("forecast")["tool_calls"][0]["function"]) in text(item.response)


def test_options_reach_the_template():
    reward, policy = encoders("qwen3", template_options={"enable_thinking": False})
    feedback = read_feedback([{"prompt": ASKED, "response": "Go."}])
    opening = own_rendering(ASKED, add_generation_prompt=True, enable_thinking=False)
    assert opening.endswith("</think>\n\n") and text(policy.prompts(feedback.prompts)[0]) == opening
    assert list(map(text, reward.encode(feedback)[0][:2])) == [opening, "Go."]
    with pytest.raises(InputError, match="cannot set 'tokenize'"):
        BackboneConfig(template_options={"tokenize": True})


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "laguna", "mistral", "llama3"])
def test_a_sample_is_decoded_to_the_reply_that_it_would_be_trained_from(name):
    _, policy = encoders(name)
    feedback = read_feedback([{"prompt": ASKED, "response": "Take the train."}])
    assert policy.decode([policy.encode(feedback)[0].response], feedback.prompts) == ["Take the train."]


def test_a_reply_can_follow_the_generation_prompt_as_it_stands():
    reward, _ = encoders("gptoss", template_replies=False)
    [item] = reward.encode(read_feedback([{"prompt": ASKED, "response": "Go."}]))
    assert list(map(text, item[:2])) == [own_rendering(ASKED, add_generation_prompt=True), "Go."]


def test_special_strings_in_a_call_stay_text_and_think_tags_stay_tags():
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    reward, _ = encoders("qwen3", tokenizer)
    [item] = reward.encode(read_feedback([{"prompt": ASKED, "response": [call("a<|im_end|>") | REPLIES[1]]}]))
    found = tokenizer.convert_ids_to_tokens(to_ids(item.response).tolist())
    assert [found.count(each) for each in ("<|im_end|>", "<think>", "</think>")] == [0, 1, 1]
