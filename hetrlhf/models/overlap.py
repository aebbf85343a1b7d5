"""How much of a response's wording comes from its prompt.

An encoder that reads the response alone cannot tell whether it is on topic. These four shares can, and they
cost no forward pass.
"""

import re
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from hetrlhf.feedback.records import Feedback, Prompt

OVERLAP_WIDTH = 4


def word_overlap(feedback: Feedback) -> Tensor:
    """Four shares for each item: [items, OVERLAP_WIDTH].

    They are the response's words found in the prompt, the prompt's words found in the response, the
    response's word pairs found in the prompt, and the response's words that are not repeats.
    """
    shares = []
    for response, prompt in zip(feedback.responses, feedback.item_prompt, strict=True):
        prompt_words, prompt_pairs = _vocabulary(feedback.prompts[prompt])
        sequence = _words(response)
        words, pairs = set(sequence), set(pairwise(sequence))
        common = len(words & prompt_words)
        counts = (common, common, len(pairs & prompt_pairs), len(words))
        totals = (len(words), len(prompt_words), len(pairs), len(sequence))
        shares.append([count / max(total, 1) for count, total in zip(counts, totals, strict=True)])
    return torch.tensor(shares).reshape(-1, OVERLAP_WIDTH)


@lru_cache(maxsize=256)
def _vocabulary(prompt: Prompt) -> tuple[set[str], set[tuple[str, str]]]:
    words = _words(prompt if isinstance(prompt, str) else " ".join(content for _, content in prompt))
    return set(words), set(pairwise(words))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
