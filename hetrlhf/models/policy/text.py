"""A policy's tokens: unlike a reward's, its responses end in a stop token."""

from collections.abc import Sequence
from typing import Any

from hetrlhf.errors import InputError
from hetrlhf.feedback.messages import Prompt, Structured, interruptions
from hetrlhf.feedback.records import Feedback
from hetrlhf.runtime.config import RuntimeConfig
from hetrlhf.runtime.tokens import TOKEN_BYTES, TextEncoder, Tokens, count, shared_bytes, to_bytes, to_ids

_PROMPT_SHARE = 8  # however long a response is, its prompt keeps an eighth of the length


class PolicyText(TextEncoder):
    """`stops` holds every token that ends a response: EOS, the checkpoint's own, and a chat turn's end."""

    def __init__(self, tokenizer: Any, config: RuntimeConfig, listed_stops: int | list[int] | None) -> None:
        super().__init__(
            tokenizer,
            config.max_length,
            causal=True,
            read_prompt=True,
            cache_gb=config.cache_gb,
            template_options=config.template_options,
            template_replies=config.template_replies,
        )
        if tokenizer.eos_token_id is None:
            raise InputError(f"backbone {tokenizer.name_or_path}: a policy's tokenizer needs an EOS token")
        listed = [listed_stops] if isinstance(listed_stops, int) else listed_stops or []
        self.end_of_text = self.end_of_turn = tokenizer.eos_token_id
        # A first token is predicted from something, so an empty prompt is the start of a document.
        start = tokenizer.bos_token_id
        self._nothing = to_bytes([self.end_of_text if start is None else start])
        self._closing, self._stop = "", tokenizer.eos_token
        if tokenizer.chat_template is not None:
            self._find_end_of_turn({self.end_of_text, *listed} if config.template_replies else set())
        self.stops = sorted({self.end_of_text, self.end_of_turn, *listed})

    @property
    def turn_ending(self) -> str:
        """What is learned after the last word of a reply in a conversation."""
        return self._closing + self._stop

    def encode(self, feedback: Feedback) -> list[Tokens]:
        """A response that had to be cut gets no stop token, since it did not end there."""
        items = []
        texts = zip(feedback.item_prompt.tolist(), feedback.responses, self._items(feedback), strict=True)
        for index, text, (prompt, whole) in texts:
            if not self._rendered(asked := feedback.prompts[index], text):
                whole += to_bytes([self.end_of_text if isinstance(asked, str) else self.end_of_turn])
            room = self.max_length - min(count(prompt), max(self.max_length // _PROMPT_SHARE, 1))
            item = self._fit(prompt or self._nothing, whole[: room * TOKEN_BYTES], count(whole) > room)
            if isinstance(text, Structured):
                item = item._replace(others=self._others(asked, text, prompt, whole))
            items.append(item)
        return items

    def prompts(self, prompts: Sequence[Prompt]) -> list[bytes]:
        return [tokens or self._nothing for tokens in super().prompts(prompts)]

    def openings(self, prompts: Sequence[Prompt], new_tokens: int) -> list[Tokens]:
        """Each prompt, cut to leave room for `new_tokens`, with a response yet to come."""
        if new_tokens >= self.max_length:
            raise InputError(
                f"max_new_tokens ({new_tokens:,}) leaves no room for a prompt in {self.max_length:,} tokens"
            )
        room = bytes(new_tokens * TOKEN_BYTES)
        return [self._fit(prompt, room, False)._replace(response=b"") for prompt in self.prompts(prompts)]

    def finished(self, response: bytes) -> bool:
        return int(to_ids(response)[-1]) in self.stops

    def decode(self, responses: Sequence[bytes], prompts: Sequence[Prompt] | None = None) -> list[str]:
        """Given each response's prompt, what the chat template writes around a plain reply is taken off."""
        tokens = [
            to_ids(response)[: -1 if self.finished(response) else None].tolist() for response in responses
        ]
        # Any other special token stays in the text, or a reward could not object to it.
        texts = [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in tokens]
        for at, prompt in enumerate(prompts or ()):
            if self._rendered(prompt, texts[at]):
                texts[at] = texts[at].removeprefix(self.chat.frame.before).removesuffix(self._closing)
        return texts

    def _others(self, asked: Any, reply: Structured, prompt: bytes, whole: bytes) -> tuple[Any, ...]:
        """`Tokens.others`, for a reply whose tokens are `whole`."""
        messages, rendered = reply.messages, self._rendered(asked, reply)
        if not (runs := interruptions(messages)):
            return ()
        if rendered:
            ends = self.tokenizer.convert_ids_to_tokens(self.stops)
            text = self.chat.finished(asked, reply)
            texts = [text[:at] for run in runs for at in self.chat.interruption(asked, messages, *run, ends)]
        else:
            prompt, opened = b"", [{"role": "assistant", "content": ""}]
            texts = []
            for first, stop in runs:
                texts += [Structured(messages[:first]), Structured(messages[:stop] + opened).rstrip()]
        before = self._tokenize(list(map(str, texts)), special_as_text=not rendered)
        places = [max(shared_bytes(own, prompt + whole) - len(prompt), 0) // TOKEN_BYTES for own in before]
        return tuple(zip(places[::2], places[1::2], strict=True))

    def _turn(self, finished: str) -> str:
        ending = self.chat.ending(finished)
        if ending != self.chat.frame.after:
            return finished.rstrip() if ending else finished + self._stop
        return finished.removesuffix(ending) + self.turn_ending

    def _find_end_of_turn(self, known: set[int]) -> None:
        """Of the special tokens after the assistant's words: the first known stop, or else the first."""
        after, number = self.chat.frame.after, self.tokenizer.convert_tokens_to_ids
        found = min(self.chat.special.finditer(after), key=lambda m: number(m[0]) not in known, default=None)
        self._closing = after[: found.start()] if found else after.rstrip()
        if found:
            self._stop, self.end_of_turn = found[0], number(found[0])
