"""What goes with an exported model so that other tools feed it text as we do: a template and a card."""

import json
from pathlib import Path
from typing import Any

import jinja2

from hetrlhf.runtime.chat import undated
from hetrlhf.runtime.tokens import TextEncoder, to_ids

# The layout that `TextEncoder` gives a conversation when the tokenizer has no template.
_PLAIN_TURNS = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_SET_REPLY_ASIDE = (
    "{% if messages[-1].role == 'assistant' %}{% set last_reply = messages[-1].content %}"
    "{% set messages = messages[:-1] %}{% set add_generation_prompt = true %}{% endif %}"
)


def start_ids(text: TextEncoder) -> list[int]:
    """The tokens before a prompt that is not a conversation: BOS, if the tokenizer adds one."""
    return to_ids(TextEncoder.prompts(text, [""])[0]).tolist()  # a policy would give an empty prompt one


def chat_template(text: TextEncoder, ending: str) -> str:
    """A template that writes a prompt as `text` does, and a final reply as it stands, then `ending`."""
    tokenizer = text.tokenizer
    if not text.read_prompt:
        turns = _literal(tokenizer.decode(start_ids(text)))
    elif tokenizer.chat_template is None:
        turns = _literal(tokenizer.decode(start_ids(text))) + _PLAIN_TURNS
    else:
        # Jinja drops a template's last newline, and whitespace that touches our tags.
        turns = _literal("") + undated(tokenizer.get_chat_template()).removesuffix("\n") + _literal("")
    reply = "{% if last_reply is defined %}{{ last_reply }}" + _literal(ending) + "{% endif %}"
    return _SET_REPLY_ASIDE + turns + reply


def write_card(folder: Path, template: str, text: TextEncoder, **facts: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hetrlhf.runs", "cards"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = _quoted
    facts |= {"start": start_ids(text), "if_empty": to_ids(text.prompts([""])[0]).tolist()}
    card = environment.get_template(template).render(text=text, **facts)
    (folder / "README.md").write_text(card, encoding="utf-8")


def _literal(text: str) -> str:
    return "{{ " + json.dumps(text) + " }}"


def _quoted(name: str) -> str:
    """A user's text as a Markdown code span that it cannot leave."""
    return "`" + json.dumps(name, ensure_ascii=False)[1:-1].replace("`", "\\u0060") + "`"
