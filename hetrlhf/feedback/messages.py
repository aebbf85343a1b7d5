"""Conversations as (role, content) pairs, whose content may stand for more than words."""

import json
from itertools import pairwise
from typing import Any, Self

Message = dict[str, Any]
Messages = tuple[tuple[str, str], ...]
Prompt = str | Messages

TOOLS = "tools"
"""The role of a first message whose content is the JSON list of the tools on offer."""
REASONING = ("reasoning_content", "reasoning", "thinking")


class Structured(str):
    """A message with reasoning or tool calls, or several turns, as plain text.

    Whatever needs only words reads the text. A chat template reads `messages`.
    """

    messages: list[Message]

    def __new__(cls, messages: list[Message]) -> Self:
        later = (f"\n\n{message['role'].capitalize()}: {_words(message)}" for message in messages[1:])
        text = super().__new__(cls, _words(messages[0]) + "".join(later))
        text.messages = messages
        return text

    def __getnewargs__(self) -> tuple[Any]:
        return (self.messages,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structured) and self.messages == other.messages

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def as_messages(turns: Messages) -> list[Message]:
    """With every field that the table gave."""
    return [
        message
        for role, text in turns
        for message in (text.messages if isinstance(text, Structured) else [{"role": role, "content": text}])
    ]


def interruptions(messages: list[Message]) -> list[tuple[int, int]]:
    """The range of each run of messages between two of the assistant's."""
    own = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    return [(before + 1, after) for before, after in pairwise(own) if after > before + 1]


def with_calls(message: Message) -> str:
    """A message's content, and then its tool calls as text."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return "\n".join(
        filter(None, [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)])
    )


def _words(message: Message) -> str:
    reasoning = next((message[name] for name in REASONING if name in message), None)
    return (f"<think>\n{reasoning}\n</think>\n\n" if reasoning else "") + with_calls(message)
