"""A policy's tokens: unlike a reward's, its responses end in a stop token."""

from collections.abc import Sequence
from typing import Any

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback, Prompt
from hetrlhf.models.config import BackboneConfig
from hetrlhf.runtime.tokens import TOKEN_BYTES, TextEncoder, Tokens, count, to_bytes, to_ids

_PROMPT_SHARE = 8  # however long a response is, its prompt keeps an eighth of the length


class PolicyText(TextEncoder):
    """`stops` holds every token that ends a response: EOS, the checkpoint's own, and a chat turn's end."""

    def __init__(self, tokenizer: Any, config: BackboneConfig, listed_stops: int | list[int] | None) -> None:
        super().__init__(
            tokenizer, config.max_length, causal=True, read_prompt=True, cache_gb=config.cache_gb
        )
        if tokenizer.eos_token_id is None:
            raise InputError(f"backbone {tokenizer.name_or_path}: a policy's tokenizer needs an EOS token")
        self.end_of_text, self.end_of_turn = tokenizer.eos_token_id, self._end_of_turn()
        listed = [listed_stops] if isinstance(listed_stops, int) else listed_stops or []
        self.stops = sorted({self.end_of_text, self.end_of_turn, *listed})

    def encode(self, feedback: Feedback) -> list[Tokens]:
        """A response that had to be cut gets no stop token, since it did not end there."""
        prompts = self.prompts(feedback.prompts)
        responses = self._tokenize(feedback.responses, special_as_text=True)
        items = []
        for index, response in zip(feedback.item_prompt, responses, strict=True):
            prompt, plain = prompts[index], isinstance(feedback.prompts[index], str)
            whole = response + to_bytes([self.end_of_text if plain else self.end_of_turn])
            room = self.max_length - min(count(prompt), max(self.max_length // _PROMPT_SHARE, 1))
            items.append(self._fit(prompt, whole[: room * TOKEN_BYTES], count(whole) > room))
        return items

    def prompts(self, prompts: Sequence[Prompt]) -> list[bytes]:
        """A first token is predicted from something, so an empty prompt is the start of a document."""
        start = self.tokenizer.bos_token_id
        empty = to_bytes([self.end_of_text if start is None else start])
        return [tokens or empty for tokens in super().prompts(prompts)]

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

    def decode(self, responses: Sequence[bytes]) -> list[str]:
        texts = [
            to_ids(response)[: -1 if self.finished(response) else None].tolist() for response in responses
        ]
        # Any other special token stays in the text, or a reward could not object to it.
        return [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in texts]

    def _end_of_turn(self) -> int:
        """The special token that the chat template writes after the assistant's words."""
        if self.tokenizer.chat_template is not None:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
            after = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("ANSWER")[2]
            if found := self._special.search(after):
                return self.tokenizer.convert_tokens_to_ids(found[0])
        return self.tokenizer.eos_token_id
