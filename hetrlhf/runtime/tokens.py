"""The one place where text becomes tokens."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import accumulate, chain, compress, pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch
import xxhash
from tqdm.auto import tqdm

from hetrlhf.feedback.messages import Prompt, Structured
from hetrlhf.feedback.records import Feedback, group_indices
from hetrlhf.runtime.cache import StateCache
from hetrlhf.runtime.chat import Chat

TOKEN_BYTES = 4
_CHARACTERS_A_CALL = 1_000_000
_PROMPT_CUTS = 8
MAX_PIECES = 64
_TOPIC_TOKENS = 128  # of a prompt that is embedded apart
_NUMBER = re.compile(r"\d+")


class Tokens(NamedTuple):
    """One item's token ids, as int32 bytes: compact, hashable, and shared among a prompt's items."""

    prompt: bytes
    response: bytes
    truncated: bool = False
    variant: int = 0
    """Tells apart copies of a text that pass through the model under different weights."""
    others: tuple[tuple[int, int], ...] = ()
    """The ranges of the response's tokens that a user or a tool wrote, with the template's around them."""

    def own(self) -> np.ndarray:
        """Which of the response's tokens the assistant wrote: [tokens] bool."""
        own = np.ones(count(self.response), bool)
        for start, stop in self.others:
            own[start:stop] = False
        return own


def to_bytes(ids: Sequence[int]) -> bytes:
    return np.array(ids, np.int32).tobytes()


def to_ids(tokens: bytes) -> np.ndarray:
    return np.frombuffer(tokens, np.int32)


def count(tokens: bytes) -> int:
    return len(tokens) // TOKEN_BYTES


def truncated_records(feedback: Feedback, tokens: list[Tokens]) -> int:
    """How many records have an item that was cut to length."""
    cut = np.array([*(item.truncated for item in tokens), False])
    return int(cut[feedback.items].any(axis=1).sum())


class TextEncoder:
    """Tokenises a prompt and a response apart, so that no token straddles the two.

    A causal model reads `[BOS] prompt | response`; an encoder reads its tokenizer's own pair, such as
    `[CLS] prompt [SEP] | response [SEP]`, or without the prompt `[CLS] response [SEP]`. Special-token strings
    in the text stay text. A conversation has the tokens of the chat template's finished rendering, and its
    response begins where they part from those of the generation prompt.

    No EOS follows the response: a base model's state there is about the next document. On SmolLM2, two
    summaries of a post differ 25 times less at EOS than at their last token. An empty response is EOS alone.

    A large table's tokens are kept on disk, within `cache_gb`.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        *,
        causal: bool,
        read_prompt: bool,
        cache_gb: float = 0,
        prefix: str = "",
        paired: bool = True,
        template_options: Mapping[str, Any] | None = None,
        template_replies: bool = True,
    ) -> None:
        self.tokenizer, self.max_length, self.cache_gb = tokenizer, max_length, cache_gb
        self.longest = max_length
        """The most tokens of an item that are read."""
        self.causal, self.read_prompt, self.prefix = causal, read_prompt, prefix
        sample = tokenizer("a", return_special_tokens_mask=True)
        ordinary = np.flatnonzero(np.array(sample["special_tokens_mask"]) == 0)
        self._start = to_bytes(sample["input_ids"][: ordinary[0]])
        self._end = to_bytes(sample["input_ids"][ordinary[-1] + 1 :])
        self._empty = to_bytes([tokenizer.eos_token_id or 0])
        if causal:
            self._end = b""
        self._between, self.response_segment = self._end, 0
        if read_prompt and paired and not causal:
            pair = tokenizer("a", "a", return_special_tokens_mask=True)
            second = np.flatnonzero(np.array(pair["special_tokens_mask"]) == 0)[len(ordinary)]
            self._between = to_bytes(pair["input_ids"][ordinary[-1] + 1 : second])
            self.response_segment = pair["token_type_ids"][second] if "token_type_ids" in pair else 0
        self.chat, self.template_replies = Chat(tokenizer, template_options or {}), template_replies
        self.renders_replies = template_replies and self._templated(())
        """Whether a plain reply in a conversation is written by the chat template."""

    def encode(self, feedback: Feedback) -> list[Tokens]:
        """Tokens for each item of `feedback`. An item's tokens depend on its own text alone."""
        start = b"" if self.read_prompt else self._start
        room = (self.max_length - count(start + self._end)) * TOKEN_BYTES
        return [
            self._fit(prompt, (start + response[:room] + self._end) or self._empty, len(response) > room)
            for prompt, response in self._items(feedback)
        ]

    def prompts(self, prompts: Sequence[Prompt]) -> list[bytes]:
        """Untruncated tokens for each prompt, ready for a response to follow."""
        templated = list(map(self._templated, prompts))
        pairs: list[tuple[Any, bool]] = list(zip(prompts, templated, strict=True))
        # A template writes its own BOS and its own special tokens.
        chats = self._tokenize([self.chat.opening(p) for p, chat in pairs if chat], special_as_text=False)
        plain = self._prefixed([_as_text(p) for p, chat in pairs if not chat])
        texts = self._tokenize(plain, special_as_text=True)
        return [next(chats) if chat else self._start + next(texts) + self._between for chat in templated]

    def unknown_share(self, texts: list[str]) -> float:
        """The mean share of a text's tokens that are the tokenizer's unknown one."""
        tokens = [to_ids(ids) for ids in self._tokenize(texts, special_as_text=True) if ids]
        return sum(float(np.mean(ids == self.tokenizer.unk_token_id)) for ids in tokens) / max(len(tokens), 1)

    @property
    def unread_ending(self) -> str:
        """What the chat template writes after a plain reply, and is not read."""
        finished = self.chat.finished((("user", "a"),), "b")
        return finished.removeprefix(self._turn(finished))

    def _templated(self, prompt: Prompt) -> bool:
        readable = self.causal and self.read_prompt and self.tokenizer.chat_template is not None
        return readable and not isinstance(prompt, str)

    def _rendered(self, prompt: Prompt, response: str) -> bool:
        return self._templated(prompt) and (self.template_replies or isinstance(response, Structured))

    def _items(self, feedback: Feedback) -> Iterator[tuple[bytes, bytes]]:
        """Each item's prompt and response, untruncated."""
        prompts = self.prompts(feedback.prompts) if self.read_prompt else [b""] * len(feedback.prompts)
        items = list(zip(feedback.item_prompt.tolist(), feedback.responses, strict=True))
        rendered = [self._rendered(feedback.prompts[prompt], response) for prompt, response in items]
        texts = [response for (_, response), chat in zip(items, rendered, strict=True) if not chat]
        plain = self._tokenize(texts if self.read_prompt else self._prefixed(texts), special_as_text=True)
        turns = self._turns(feedback.prompts, prompts, list(compress(items, rendered)))
        for (prompt, _), chat in zip(items, rendered, strict=True):
            yield next(turns) if chat else (prompts[prompt], next(plain))

    def _turns(
        self, prompts: Sequence[Any], opened: list[bytes], items: list[tuple[int, str]]
    ) -> Iterator[tuple[bytes, bytes]]:
        """No token spans a special one, so a rendering is tokenised from the last that its prompt shares."""
        known: dict[int, str] = {}
        texts, reused = [], []
        for prompt, response in items:
            opening = known[prompt] = known.get(prompt) or self.chat.opening(prompts[prompt])
            finished = self.chat.finished(prompts[prompt], response)
            before = self.chat.before_reply(prompts[prompt], opening, finished)
            marks = list(self.chat.special.finditer(before)) if before is opening else []
            cut = next((m.start() for m in reversed(marks) if finished.startswith(before[: m.end()])), 0)
            texts += [before[cut:], self._turn(finished)[cut:]]
            reused.append(opened[prompt] if cut else b"")
        tokens = self._tokenize(texts, special_as_text=False)
        for whole, before_ids, turn in zip(reused, tokens, tokens, strict=True):
            split = shared_bytes(before_ids, turn)
            yield whole[: len(whole) - len(before_ids)] + turn[:split], turn[split:]

    def _turn(self, finished: str) -> str:
        """A finished conversation, as far as it is read."""
        return finished.removesuffix(self.chat.ending(finished))

    def _prefixed(self, texts: list[str]) -> list[str]:
        return [self.prefix + text for text in texts] if self.prefix else texts

    def _fit(self, prompt: bytes, response: bytes, response_cut: bool) -> Tokens:
        room = self.max_length - count(response)
        if count(prompt) <= room:
            return Tokens(prompt, response, response_cut)
        # Few distinct lengths, so that a long prompt's responses still share it.
        step = max(self.max_length // _PROMPT_CUTS, 1)
        room = room // step * step or room
        return Tokens(_ends(prompt, room), response, True)

    def _tokenize(self, texts: list[str], special_as_text: bool) -> Iterator[bytes]:
        options = {"add_special_tokens": False, "split_special_tokens": special_as_text}
        batches = group_indices(np.cumsum([len(text) + 1 for text in texts]) // _CHARACTERS_A_CALL)
        cache = self._cache() if len(batches) > 1 else None
        for batch in tqdm(batches, desc="Tokenising", delay=2, leave=False, disable=None):
            own = texts[batch[0] : batch[-1] + 1]
            key = (orjson.dumps(options), orjson.dumps(own))
            # An entry is each text's length, and then all their ids.
            if (stored := cache.get([key]).get(key) if cache else None) is None:
                ids = self.tokenizer(own, **options, return_attention_mask=False, verbose=False)["input_ids"]
                stored = torch.from_numpy(np.fromiter(chain(map(len, ids), *ids), np.int32))
                if cache:
                    cache.put({key: stored})
            entry = stored.numpy().tobytes()
            ends = accumulate(stored[: len(own)].tolist(), initial=len(own))
            yield from (entry[start * TOKEN_BYTES : end * TOKEN_BYTES] for start, end in pairwise(ends))

    def _cache(self) -> StateCache | None:
        """Holds the tokenizer's own answers, named by its whole definition: our code cannot outdate them."""
        if not self.cache_gb or not self.tokenizer.is_fast:
            return None
        definition = orjson.loads(self.tokenizer.backend_tokenizer.to_str())
        definition |= {"padding": None, "truncation": None}  # each call sets these anew
        definition["by"] = [type(self.tokenizer).__name__, *map(version, ("tokenizers", "transformers"))]
        name = xxhash.xxh3_128_hexdigest(orjson.dumps(definition))
        return StateCache(f"tokens-{name}", torch.int32, self.cache_gb * 1e9)


class ClassifierEncoder(TextEncoder):
    """For a causal reward model that others trained: the tokens that they would give it.

    A conversation is rendered to its very end, and a plain prompt is one text with its response, or with
    `as_chat` a user's message. Such a model reads its last token that is not `padding`.
    """

    def __init__(
        self, tokenizer: Any, max_length: int, as_chat: bool, padding: int | None, **settings: Any
    ) -> None:
        super().__init__(tokenizer, max_length, causal=True, read_prompt=True, **settings)
        self.as_chat = as_chat
        self._padding = "" if padding is None else tokenizer.decode([padding])
        added = tokenizer("a")["input_ids"][count(self._start + next(self._tokenize(["a"], True))) :]
        self.closing = [token for token in added if token != padding]
        """What the tokenizer puts after a plain text."""

    def _items(self, feedback: Feedback) -> Iterator[tuple[bytes, bytes]]:
        prompts = feedback.prompts
        if self.as_chat:
            prompts = [(("user", self.prefix + own),) if isinstance(own, str) else own for own in prompts]
        plain = [not self._templated(prompts[at]) for at in feedback.item_prompt.tolist()]
        items = compress(zip(feedback.item_prompt.tolist(), feedback.responses, strict=True), plain)
        texts = self._tokenize(self._prefixed([_as_text(prompts[at]) + text for at, text in items]), True)
        for joined, apart in zip(plain, super()._items(replace(feedback, prompts=prompts)), strict=True):
            if joined and (whole := self._start + next(texts) + to_bytes(self.closing)):
                split = min(shared_bytes(apart[0], whole), len(whole) - TOKEN_BYTES)
                apart = whole[:split], whole[split:]
            yield apart

    def _turn(self, finished: str) -> str:
        return finished.removesuffix(self._padding)


class NoEncoder(TextEncoder):
    """For no backbone."""

    def __init__(self) -> None:
        self.causal = False

    def encode(self, feedback: Feedback) -> list[Tokens]:
        return [Tokens(b"", b"")] * len(feedback.responses)

    def unknown_share(self, texts: list[str]) -> float:
        return 0.0


class ApartEncoder(TextEncoder):
    """For a sentence encoder: a prompt and a response are each an input of its own.

    A response may be many times `max_length`, and is then embedded in `pieces`.
    """

    def __init__(self, tokenizer: Any, max_length: int, cache_gb: float = 0, prefix: str = "") -> None:
        super().__init__(
            tokenizer, max_length, causal=False, read_prompt=False, cache_gb=cache_gb, prefix=prefix
        )
        self._room = max_length - count(self._start + self._end)
        self.longest = MAX_PIECES * self._room

    def encode(self, feedback: Feedback) -> list[Tokens]:
        said = [p if isinstance(p, str) else "\n".join(content for _, content in p) for p in feedback.prompts]
        # A serial number would pass for a topic, and might tell whose row it is.
        said = self._prefixed([_NUMBER.sub("0", text) for text in said])
        room = min(self._room, _TOPIC_TOKENS)
        prompts = [self._framed(ids, room) for ids in self._tokenize(said, special_as_text=True)]
        responses = self._tokenize(self._prefixed(feedback.responses), special_as_text=True)
        return [
            Tokens(prompts[prompt], self._framed(response, self.longest), count(response) > self.longest)
            for prompt, response in zip(feedback.item_prompt.tolist(), responses, strict=True)
        ]

    def pieces(self, text: bytes) -> list[bytes]:
        """Inputs that fit. Cuts are at fixed places, so what two texts begin with is embedded alike."""
        if count(text) <= self.max_length:
            return [text]
        inner, size = text[len(self._start) : len(text) - len(self._end)], self._room * TOKEN_BYTES
        return [self._start + inner[at : at + size] + self._end for at in range(0, len(inner), size)]

    def _framed(self, text: bytes, most: int) -> bytes:
        return (self._start + _ends(text, most) + self._end) or self._empty


def _ends(text: bytes, room: int) -> bytes:
    """At most `room` tokens. The middle goes: a prompt starts with instructions and ends with a question."""
    if count(text) <= room:
        return text
    return text[: (room + 1) // 2 * TOKEN_BYTES] + text[len(text) - room // 2 * TOKEN_BYTES :]


def shared_bytes(first: bytes, second: bytes) -> int:
    """The length of the tokens that both begin with."""
    size = min(len(first), len(second))
    differing = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - differing.bit_length()) // (8 * TOKEN_BYTES) * TOKEN_BYTES


def _as_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "".join(f"{role.capitalize()}: {content}\n\n" for role, content in prompt) + "Assistant:"
