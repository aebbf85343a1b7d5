"""The one place where text becomes tokens."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from importlib.metadata import version
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import jinja2
import numpy as np
import orjson
import torch
import xxhash
from tqdm.auto import tqdm

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback, Messages, Prompt, group_indices
from hetrlhf.models.cache import StateCache

TOKEN_BYTES = 4
_CHARACTERS_A_CALL = 1_000_000
_PROMPT_CUTS = 8
_TEMPLATE_DATE = datetime(2025, 1, 1)


class Tokens(NamedTuple):
    """One item's token ids, as int32 bytes: compact, hashable, and shared among a prompt's items."""

    prompt: bytes
    response: bytes
    truncated: bool = False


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

    A causal model reads `[BOS] prompt | response`; an encoder reads `[CLS] prompt [SEP] | response [SEP]`
    or, without the prompt, `[CLS] response [SEP]`. Special-token strings in the text stay text.

    No EOS follows the response: a base model's state there is about the next document. On SmolLM2, two
    summaries of a post differ 25 times less at EOS than at their last token. An empty response is EOS alone.

    A large table's tokens are kept on disk, within `cache_gb`.
    """

    def __init__(
        self, tokenizer: Any, max_length: int, *, causal: bool, read_prompt: bool, cache_gb: float = 0
    ) -> None:
        self.tokenizer, self.max_length, self.cache_gb = tokenizer, max_length, cache_gb
        self.causal, self.read_prompt = causal, read_prompt
        sample = tokenizer("a", return_special_tokens_mask=True)
        ordinary = np.flatnonzero(np.array(sample["special_tokens_mask"]) == 0)
        self._start = to_bytes(sample["input_ids"][: ordinary[0]])
        self._end = to_bytes(sample["input_ids"][ordinary[-1] + 1 :])
        self._empty = to_bytes([tokenizer.eos_token_id or 0])
        if causal:
            self._end = b""
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode(self, feedback: Feedback) -> list[Tokens]:
        """Tokens for each item of `feedback`. An item's tokens depend on its own text alone."""
        prompts = self.prompts(feedback.prompts) if self.read_prompt else [b""] * len(feedback.prompts)
        start = b"" if self.read_prompt else self._start
        room = (self.max_length - count(start + self._end)) * TOKEN_BYTES
        responses = self._tokenize(feedback.responses, special_as_text=True)
        return [
            self._fit(
                prompts[prompt], (start + response[:room] + self._end) or self._empty, len(response) > room
            )
            for prompt, response in zip(feedback.item_prompt.tolist(), responses, strict=True)
        ]

    def prompts(self, prompts: Sequence[Prompt]) -> list[bytes]:
        """Untruncated tokens for each prompt, ready for a response to follow."""
        has_template = self.causal and self.tokenizer.chat_template is not None
        templated = [has_template and not isinstance(prompt, str) for prompt in prompts]
        pairs = list(zip(prompts, templated, strict=True))
        # A template writes its own BOS and its own special tokens.
        chats = self._tokenize([self._chat(p) for p, chat in pairs if chat], special_as_text=False)
        texts = self._tokenize([_as_text(p) for p, chat in pairs if not chat], special_as_text=True)
        return [next(chats) if chat else self._start + next(texts) + self._end for chat in templated]

    def _fit(self, prompt: bytes, response: bytes, response_cut: bool) -> Tokens:
        room = self.max_length - count(response)
        if count(prompt) <= room:
            return Tokens(prompt, response, response_cut)
        # Few distinct lengths, so that a long prompt's responses still share it.
        step = max(self.max_length // _PROMPT_CUTS, 1)
        room = room // step * step or room
        # The middle goes: the start holds BOS and the instructions, and the end holds the question.
        head, tail = (room + 1) // 2 * TOKEN_BYTES, room // 2 * TOKEN_BYTES
        return Tokens(prompt[:head] + prompt[len(prompt) - tail :], response, True)

    def _chat(self, messages: Any) -> str:
        def defuse(text: str) -> str:
            return self._special.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", text)

        turns = [{"role": defuse(role), "content": defuse(content)} for role, content in messages]
        template = undated(self.tokenizer.get_chat_template())
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, chat_template=template
            )
        except jinja2.TemplateError as error:
            opening = f"{messages[0][1]!r:.60}"
            raise InputError(
                f"the chat template refuses the conversation starting {opening}: {error}"
            ) from None

    def _tokenize(self, texts: list[str], *, special_as_text: bool) -> Iterator[bytes]:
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


def undated(template: str) -> str:
    """Some templates write today's date, which would change a text's score from one day to the next."""
    today = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(today, lambda call: call[1] + _TEMPLATE_DATE.strftime(call[2]) + call[1], template)


def _as_text(prompt: str | Messages) -> str:
    if isinstance(prompt, str):
        return prompt
    return "".join(f"{role.capitalize()}: {content}\n\n" for role, content in prompt) + "Assistant:"
