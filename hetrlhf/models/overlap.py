"""How much of a response's wording comes from its prompt.

An encoder that reads the response alone cannot tell whether it is on topic. These four shares can, and they
cost no forward pass.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import xxhash
from torch import Tensor

from hetrlhf.feedback.records import Feedback, Prompt, group_indices

OVERLAP_WIDTH = 4
_BUCKETS = 256
_WORD = re.compile(r"\w+")
_ASCII_WORDS = "".join(each.lower() if _WORD.match(each) else " " for each in map(chr, range(128)))


def word_overlap(feedback: Feedback) -> Tensor:
    """Four shares for each item: [items, OVERLAP_WIDTH].

    They are the response's words found in the prompt, the prompt's words found in the response, the
    response's word pairs found in the prompt, and the response's words that are not repeats.
    """
    shares = np.zeros((len(feedback.responses), OVERLAP_WIDTH), np.float32)
    for items in group_indices(feedback.item_prompt):
        prompt = feedback.prompts[int(feedback.item_prompt[items][0])]
        context = _prompt_words(prompt)
        prompt_words, prompt_pairs = set(context), set(pairwise(context))
        for item in items.tolist():
            sequence = _words(feedback.responses[item])
            words, pairs = set(sequence), set(pairwise(sequence))
            common = len(words & prompt_words)
            shares[item] = (
                common / (len(words) or 1),
                common / (len(prompt_words) or 1),
                len(pairs & prompt_pairs) / (len(pairs) or 1),
                len(words) / (len(sequence) or 1),
            )
    return torch.from_numpy(shares)


def word_counts(prompts: Sequence[Prompt]) -> Tensor:
    """Hashed words, as a rough embedding for when there is no other: [prompts, buckets]."""
    counts = np.zeros((len(prompts), _BUCKETS), np.float32)
    for row, prompt in zip(counts, prompts, strict=True):
        for word in {*_prompt_words(prompt)}:
            row[0 if word.isdigit() else xxhash.xxh3_64_intdigest(word.encode()) % _BUCKETS] = 1
    return torch.from_numpy(counts)


def _prompt_words(prompt: Prompt) -> list[str]:
    return _words(prompt if isinstance(prompt, str) else " ".join(content for _, content in prompt))


def _words(text: str) -> list[str]:
    # The same words either way; translating ASCII is several times faster than matching.
    return text.translate(_ASCII_WORDS).split() if text.isascii() else _WORD.findall(text.lower())
