"""Conversations as a tokenizer's chat template writes them."""

import json
import logging
import re
from collections.abc import Callable, Container, Iterator, Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import jinja2

from hetrlhf.errors import InputError
from hetrlhf.feedback.messages import REASONING, TOOLS, Message, Messages, Structured, as_messages, with_calls

logger = logging.getLogger(__name__)

_TEMPLATE_DATE = datetime(2025, 1, 1)
_THINK_TAGS = ("<think>", "</think>")  # templates look for these in a reply's content
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError)
_QUESTION, _ANSWER = "QUESTION_MARK", "ANSWER_MARK"
_ASKED = (("user", _QUESTION),)


class Frame(NamedTuple):
    """What a template writes around a plain reply: after the generation prompt, and after the words."""

    before: str
    after: str


class Chat:
    """What a template would drop or cannot take is given to it in another form; see `_forms`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, dict(options)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._unwritten: set[str] = set()
        for name in options:
            if name not in str(tokenizer.chat_template):
                logger.warning(f"The chat template of {tokenizer.name_or_path} has no option '{name}'.")

    def opening(self, prompt: Messages) -> str:
        """The prompt, ready for a reply to be generated."""
        return self._written(prompt, True)

    def finished(self, prompt: Messages, reply: str) -> str:
        text = self._written((*prompt, ("assistant", reply)), False)
        last = as_messages((("assistant", reply),))[-1]
        for name in (last.keys() & REASONING) - self._unwritten:
            if self._defused(last[name]).strip() not in text:
                self._unwritten.add(name)
                logger.warning(f"The chat template does not write a reply's '{name}', so it is not read.")
        return text

    def before_reply(self, prompt: Messages, opening: str, finished: str) -> str:
        """The text whose shared beginning with `finished` is the prompt: as a rule, `opening` itself."""
        if finished.startswith(opening[: len(opening) - self._unshared]):
            return opening
        # This template writes the earlier turns otherwise once a reply follows them.
        return self.finished(prompt, _ANSWER).rpartition(_ANSWER)[0].removesuffix(self.frame.before)

    def ending(self, finished: str) -> str:
        """What follows the reply's last word. A tool call may end otherwise than a plain reply does."""
        if self.frame.after and finished.endswith(self.frame.after):
            return self.frame.after
        last = max((found.span() for found in self.special.finditer(finished)), default=(0, 0))
        return finished[last[0] :] if self.frame.after and not finished[last[1] :].strip() else ""

    def interruption(
        self, prompt: Messages, reply: list[Message], first: int, stop: int, ends: Container[str]
    ) -> tuple[int, int]:
        """Where others' messages `reply[first:stop]` lie in the finished conversation.

        That is from the token that closes the turn before them, one of `ends` if there is one, to the end of
        the generation prompt after them. Templates write a turn otherwise once more follow it, so a message
        is found by what changes with it.
        """

        def written(messages: list[Message], open_reply: bool = False) -> str:
            return self._written((*prompt, ("assistant", Structured(messages))), open_reply)

        def after(changed: range, upto: int | None = None) -> str:
            other = [_changed(each) if at in changed else each for at, each in enumerate(reply)]
            backwards = (written(messages[:upto], upto is not None)[::-1] for messages in (reply, other))
            text = next(backwards)
            return text[: _shared(text, next(backwards))][::-1]

        size, theirs = len(written(reply)), range(first, stop)
        since, rest = after(range(first - 1, first)), after(theirs)
        marks = self.special.finditer(since, 0, max(len(since) - len(rest), 0))
        closing = min(marks, key=lambda mark: mark[0] not in ends, default=None)
        start = size - len(since) + (closing.end() if closing else 0)
        return start, max(start, size - len(rest) + _shared(rest, after(theirs, stop)))

    @cached_property
    def frame(self) -> Frame:
        before, _, after = self.finished(_ASKED, _ANSWER).rpartition(_ANSWER)
        return Frame(before[len(self.opening(_ASKED)) - self._unshared :], after)

    @cached_property
    def _unshared(self) -> int:
        """How much of the generation prompt a finished turn lacks, such as an opened think block."""
        opening, finished = self.opening(_ASKED), self.finished(_ASKED, _ANSWER)
        return len(opening) - _shared(opening, finished)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of multimodal models skip content that is not a list of parts."""
        asked = as_messages(_ASKED)
        return not self._shows(_QUESTION, asked) and self._shows(_QUESTION, _in_parts(asked))

    def _shows(self, word: str, messages: list[Message]) -> bool:
        try:
            return word in self._apply(messages, None, True)
        except _REFUSALS:
            return False

    def _written(self, turns: Messages, open_reply: bool) -> str:
        tools = self._defused(json.loads(turns[0][1])) if turns[0][0] == TOOLS else None
        messages = self._defused(as_messages(turns[tools is not None :]))
        cause: object = None
        for form, offered in _forms(messages, tools):
            try:
                text = self._render(form, offered, open_reply)
                if self._holds_tools(text, form, offered, open_reply):
                    return text
            except _REFUSALS as error:
                cause = error
        raise InputError(f"the chat template refuses the conversation starting {turns[0][1]!r:.60}: {cause}")

    def _holds_tools(self, text: str, messages: list[Message], tools: Any, open_reply: bool) -> bool:
        """Whether the template wrote the calls and the tools: if it did, other names give another text."""
        if tools and text == self._render(messages, list(map(_renamed, tools)), open_reply):
            return False
        for at, message in enumerate(messages):
            if "tool_calls" in message:
                other = message | {"tool_calls": list(map(_renamed, message["tool_calls"]))}
                if text == self._render([*messages[:at], other, *messages[at + 1 :]], tools, open_reply):
                    return False
        return True

    def _render(self, messages: list[Message], tools: Any, open_reply: bool) -> str:
        return self._apply(_in_parts(messages) if self._needs_parts else messages, tools, open_reply)

    def _apply(self, messages: list[Message], tools: Any, open_reply: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=open_reply,
            chat_template=undated(self.tokenizer.get_chat_template(tools=tools)),
            **self.options,
        )

    def _defused(self, value: Any) -> Any:
        """Special-token strings in the table's text stay text."""
        if isinstance(value, dict):
            return {self._defused(name): self._defused(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._defused, value))
        return self.special.sub(_broken, value) if isinstance(value, str) else value


@lru_cache(16)
def undated(template: str) -> str:
    """Some templates write today's date, which would change a text's score from one day to the next."""
    today = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(today, lambda call: call[1] + _TEMPLATE_DATE.strftime(call[2]) + call[1], template)


def _broken(found: re.Match) -> str:
    return found[0] if found[0] in _THINK_TAGS else f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}"


def _forms(messages: list[Message], tools: Any) -> Iterator[tuple[list[Message], Any]]:
    """As written; then with arguments as JSON text, with calls as content, and with tools as content."""
    rewrites: tuple[Callable[[Message], Message], ...] = (dict, _arguments_as_text, _calls_as_text)
    for rewrite in rewrites if any("tool_calls" in message for message in messages) else rewrites[:1]:
        first, *rest = map(rewrite, messages)
        yield [first, *rest], tools
        if tools:
            listed = f"Tools: {json.dumps(tools, ensure_ascii=False)}\n\n"
            yield [first | {"content": listed + first["content"]}, *rest], None


def _arguments_as_text(message: Message) -> Message:
    def written(call: Message) -> Message:
        arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = list(map(written, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


def _calls_as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    return {name: message[name] for name in message if name != "tool_calls"} | {
        "content": with_calls(message)
    }


def _shared(first: str, second: str) -> int:
    """The length of what both begin with."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _changed(message: Message) -> Message:
    """With another ending."""
    if "tool_calls" not in message:
        return message | {"content": _ANSWER}
    *calls, last = message["tool_calls"]
    function = last["function"] | {"arguments": {_QUESTION: _ANSWER}}
    return message | {"tool_calls": [*calls, last | {"function": function}]}


def _renamed(tool: Message) -> Message:
    return tool | {"function": tool.get("function", {}) | {"name": _ANSWER}}


def _in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
