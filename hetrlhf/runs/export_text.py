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
_IS_FINISHED = "{% set finished = messages[-1].role == 'assistant' and not add_generation_prompt %}"
_SET_REPLY_ASIDE = (
    "{% if messages[-1].role == 'assistant' %}{% set last_reply = messages[-1].content %}"
    "{% set messages = messages[:-1] %}{% set add_generation_prompt = true %}{% endif %}"
)


def start_ids(text: TextEncoder) -> list[int]:
    """The tokens before a prompt that is not a conversation: BOS, if the tokenizer adds one."""
    return to_ids(TextEncoder.prompts(text, [""])[0]).tolist()  # a policy would give an empty prompt one


def own_template(text: TextEncoder) -> str:
    """The tokenizer's template as `text` applies it: with no date, and with our options as its defaults."""
    defaults = (
        f"{{% if {name} is not defined %}}{{% set {name} = {_expression(value)} %}}{{% endif %}}"
        for name, value in text.chat.options.items()
    )
    # Jinja drops a template's last newline, and whitespace that touches our tags.
    own = undated(text.tokenizer.get_chat_template()).removesuffix("\n")
    return "".join(defaults) + _literal("") + own + _literal("")


def chat_template(text: TextEncoder, ending: str) -> str:
    """A template that writes a conversation as `text` reads it, and `ending` after a final reply."""
    tokenizer = text.tokenizer
    if text.renders_replies:
        after = _expression(text.unread_ending)
        cut = f"{{{{ whole.removesuffix({after}) + {_expression(ending)} if finished else whole }}}}"
        return _IS_FINISHED + "{% set whole %}" + own_template(text) + "{% endset %}" + cut
    if not text.read_prompt:
        turns = _literal(tokenizer.decode(start_ids(text)))
    elif tokenizer.chat_template is None:
        turns = _literal(tokenizer.decode(start_ids(text))) + _PLAIN_TURNS
    else:
        turns = own_template(text)
    reply = "{% if last_reply is defined %}{{ last_reply }}" + _literal(ending) + "{% endif %}"
    return _SET_REPLY_ASIDE + turns + reply


def write_card(folder: Path, template: str, text: TextEncoder, **facts: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hetrlhf.runs", "cards"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"quoted": _quoted, "literal": _python_text}
    facts |= {"start": start_ids(text), "if_empty": to_ids(text.prompts([""])[0]).tolist()}
    card = environment.get_template(template).render(text=text, **facts)
    (folder / "README.md").write_text(card, encoding="utf-8")


def _literal(text: str) -> str:
    return "{{ " + _expression(text) + " }}"


def _expression(value: Any) -> str:
    """Jinja reads JSON, but for its null."""
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _python_text(text: str) -> str:
    """A string literal that cannot close the card's block of code."""
    return ascii(text).replace("`", "\\x60")


def _quoted(name: str) -> str:
    """A user's text as a Markdown code span that it cannot leave."""
    return "`" + json.dumps(name, ensure_ascii=False)[1:-1].replace("`", "\\u0060") + "`"
