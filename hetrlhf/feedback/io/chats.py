"""One cell as text or as a conversation, however the field writes its messages."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, filterfalse, islice, repeat
from operator import eq, itemgetter
from typing import Any

import numpy as np
import orjson

from hetrlhf.feedback.io import cells
from hetrlhf.feedback.io.tables import Coded, Table
from hetrlhf.feedback.messages import REASONING, TOOLS, Message, Messages, Prompt, Structured

_SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_REGULAR = {
    ("role", "content"): {role: role for role in ("user", "assistant", "system")},
    ("from", "value"): {"human": "user", "gpt": "assistant", "system": "system"},
}
_MARK = "<extra_id_1>"
_TEXT_PARTS = ("text", "input_text", "output_text")
_KEYS = "|".join(("role", "content", "from", "value", "tool_calls", *REASONING))
_WRITTEN_OUT = re.compile(rf"""\s*\[?\s*\{{\s*(["'])({_KEYS})\1\s*:""")
_SPEAKER = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](user|assistant|system|human|gpt|function_call)["']"""
)


def column(table: Table, name: str) -> Coded:
    """Conversations may be written out as text in a CSV's cells. Elsewhere, only a whole column may be."""
    values = (coded := Coded.of(table.columns[name])).values
    if (regular := _regular(values)) is not None:
        return Coded(regular, coded.codes)
    if table.typed:
        written = all(isinstance(cell, str) and _is_written_out(cell) for cell in values)
    else:
        written = any(isinstance(cell, str) and "{" in cell for cell in values)
    return cells.converted(table, name, coded, _decoded if written else text_or_messages)


def text_or_messages(cell: Any) -> Prompt:
    if isinstance(cell, str):
        return cells.within_limit(cell if isinstance(cell, Structured) else str(cell))  # not NumPy's kind
    if cell is None:
        raise ValueError("is missing")
    listed = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    if not (turns := tuple(_turn(message, cell) for message in listed)):
        raise ValueError("is an empty list of messages")
    cells.within_limit("".join(content for _, content in turns))
    return turns


def transcript(text: str) -> Messages | None:
    """The turns of `Human: ... Assistant: ...`, as hh-rlhf writes them, if the text is such."""
    before, found, text = text.partition("Human:")
    if not found or before.strip():
        return None
    turns: list[tuple[str, str]] = []
    while found:
        # A speaker who follows themself is quoting, so only the other's name ends a turn.
        role, other = ("assistant", "\n\nHuman:") if len(turns) % 2 else ("user", "\n\nAssistant:")
        words, found, text = text.partition(other)
        turns.append((role, words.removeprefix(" ")))
    return tuple(turns)


def with_marked_turns(prompts: Coded) -> Coded:
    """HelpSteer writes a prompt of several turns as one text, with a mark before each speaker's name."""

    def turns(text: Any) -> Prompt:
        if type(text) is not str or _MARK not in text:
            return text
        parts = ["User", *re.split(f"\n{_MARK}(User|Assistant)\n", text)]
        found = tuple(zip(map(str.lower, parts[::2]), parts[1::2], strict=True))
        return found if len(found) > 1 and found[-1][0] == "user" else text

    return Coded(list(map(turns, prompts.values)), prompts.codes)


def tools(cell: Any) -> str:
    """The tools on offer as JSON text, or nothing."""
    listed = cells.container(cell, list)
    if not all(isinstance(tool, Mapping) for tool in listed):
        raise ValueError(f"must be a list of tools, not {cell!r:.60}")
    return cells.within_limit(_json([_function(tool) for tool in listed])) if listed else ""


def twins(first: Any, second: Any) -> list[list[Any]] | None:
    """The prompts and each side's replies, if regular conversations differ only in their last message.

    What the sides share is then read once.
    """
    if {*map(type, first), *map(type, second)} != {list} or not (all(first) and all(second)):
        return None
    contexts = list(map(itemgetter(slice(-1)), first))
    if not all(map(eq, contexts, map(itemgetter(slice(-1)), second))):
        return None
    replies = [_regular_turns(list(map(itemgetter(-1), side)), 1) for side in (first, second)]
    words = [own[1] for own in replies if own and {*own[0]} == {"assistant"}]
    prompts = _regular(contexts) if len(words) == 2 else None
    return [prompts, *words] if prompts else None


def _regular(values: Sequence[Any]) -> list[Messages] | None:
    """As `text_or_messages`, but all at once, if every message is just a usual role and its words."""
    if (types := set(map(type, values))) not in ({list}, {dict}):
        return None
    sizes = list(map(len, values)) if list in types else [1] * len(values)
    found = _regular_turns(list(chain.from_iterable(values)) if list in types else values, max(sizes))
    if found is None or not min(sizes):
        return None
    return list(map(tuple, map(islice, repeat(zip(*found, strict=True)), sizes)))


def _regular_turns(messages: Sequence[Any], most: int) -> tuple[list[str], list[str]] | None:
    """Each message's role and words. A cell has at `most` so many of them."""
    try:
        (role, content), roles = next(each for each in _REGULAR.items() if each[0][0] in messages[0])
        words = list(map(itemgetter(content), messages))
        speakers = list(map(roles.__getitem__, map(itemgetter(role), messages)))
        "".join(filterfalse(str.isascii, words)).encode()
    except (LookupError, TypeError, ValueError, StopIteration):
        return None
    fits = max(map(len, words)) * most <= cells.MAX_TEXT_CHARACTERS
    return (speakers, words) if fits and set(map(len, messages)) == {2} else None


def _is_written_out(cell: str) -> bool:
    return _WRITTEN_OUT.match(cell) is not None and _SPEAKER.search(cell) is not None


def _decoded(cell: Any) -> Prompt:
    written = isinstance(cell, str) and _is_written_out(cell)
    return text_or_messages(cells.decoded(cell) if written else cell)


def _turn(written: Any, cell: Any) -> tuple[str, str]:
    given: Any = written if isinstance(written, Mapping) else {}
    role, content = given.get("role"), given.get("content")
    calls = given.get("tool_calls") if given.get("tool_calls") is not None else given.get("function_call")
    if role is None and isinstance(speaker := given.get("from"), str):
        role, content = _SPEAKERS.get(speaker.lower(), speaker), given.get("value")
        if speaker == "function_call":
            content, calls = "", content
    if not isinstance(role, str):
        raise ValueError(f"must be text or a list of messages with a text role and content, not {cell!r:.60}")
    role = role.lower()
    extra: Message = {name: given[name] for name in REASONING if given.get(name) not in (None, "")}
    if isinstance(content, list | tuple | np.ndarray):
        content = "".join(map(_part, content))
    if calls := _calls(calls):
        extra["tool_calls"] = calls
    if role == "tool":
        extra |= {name: given[name] for name in ("name", "tool_call_id") if given.get(name)}
    if role == TOOLS:
        content = tools(content) or "[]"
    if content is None and extra:
        content = ""
    if not all(isinstance(each, str) for each in (content, *(extra[n] for n in extra if n != "tool_calls"))):
        raise ValueError(f"must be text or a list of messages with a text role and content, not {cell!r:.60}")
    return role, Structured([{"role": role, "content": content} | extra]) if extra else content


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return part["text"]
    raise ValueError(f"has a part that is not text, and only text can be read: {part!r:.60}")


def _calls(written: Any) -> list[Message]:
    """As chat templates take them: each has a `function`, whose `arguments` are an object."""
    written = cells.decoded(written) if isinstance(written, str) and written else written
    calls = []
    for call in [written] if isinstance(written, Mapping) else cells.container(written, list):
        call = _function(call) if isinstance(call, Mapping) else {}
        if not isinstance(function := call.get("function"), Mapping) or not isinstance(
            function.get("name"), str
        ):
            raise ValueError(f"has a tool call that names no function: {written!r:.60}")
        arguments = function.get("arguments")
        # A rejected call may well have broken arguments, which are kept as they are.
        with suppress(ValueError):
            arguments = cells.container(arguments, dict)
        calls.append(call | {"function": {**function, "arguments": arguments}})
    return orjson.loads(_json(calls)) if calls else []


def _function(tool: Mapping[str, Any]) -> Message:
    if "function" in tool:
        return dict(tool)
    outer = {"type": "function"} | ({"id": tool["id"]} if tool.get("id") else {})
    return outer | {"function": {name: tool[name] for name in tool if name not in outer}}


def _json(value: Any) -> str:
    try:
        return orjson.dumps(value, default=np.ndarray.tolist).decode()
    except TypeError as error:
        raise ValueError(f"cannot be written as JSON: {error}") from None
