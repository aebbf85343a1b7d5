"""OpenRLHF's remote reward protocol. A query is a prompt and its response, decoded with special tokens."""

import re
from itertools import pairwise
from typing import Any

from hetrlhf.errors import InputError

# The openings of a turn in ChatML, Llama 3 and Gemma.
_TURN = re.compile(
    r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n|<start_of_turn>(\w+)\n"
)
_SPECIAL = r"(?:<\|\w+\|>|</?s>|<(?:bos|eos|pad|end_of_turn)>)"
_OPENING, _ENDING = re.compile(rf"{_SPECIAL}*"), re.compile(rf"(?:\s?{_SPECIAL})+\s*\Z")
_TAIL = 200  # characters


def rows_of(queries: list[str], prompts: list[str]) -> list[dict[str, Any]]:
    """Each prompt and response as they were before the policy's template and tokenizer."""
    if len(queries) != len(prompts):
        raise InputError(f"there are {len(queries):,} queries and {len(prompts):,} prompts")
    return [
        {"prompt": _messages(prompt), "response": _unended(_after(prompt, query))}
        for query, prompt in zip(queries, prompts, strict=True)
    ]


def _after(prompt: str, query: str) -> str:
    """A long prompt loses its beginning before it is sampled from, so its end is looked for too."""
    for known in (prompt, prompt[-_TAIL:]):
        if (at := query.find(known)) >= 0:
            return query[at + len(known) :]
    raise InputError("a query does not hold its prompt, so its response cannot be found")


def _unended(text: str) -> str:
    return text[:-_TAIL] + _ENDING.sub("", text[-_TAIL:])


def _messages(prompt: str) -> str | list[dict[str, str]]:
    turns = list(_TURN.finditer(prompt))
    if len(turns) < 2:
        return _OPENING.sub("", prompt, count=1)
    # The last turn is the response's own opening.
    return [
        {
            "role": turn[turn.lastindex or 0].replace("model", "assistant"),
            "content": _unended(prompt[turn.end() : later.start()]),
        }
        for turn, later in pairwise(turns)
    ]
