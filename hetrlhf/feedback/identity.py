"""When two texts are the same text, and two records the same record."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from hetrlhf.feedback.records import ANONYMOUS, PADDING, Feedback, Prompt

# Spaces, invisible characters, and quotation marks, which editors change as one types.
_UNREAD_ASCII = b" \t\n\r\v\f'\""
_UNREAD = re.compile("[\u0085\u00ad\u200b-\u200f\u2018-\u201f\u2028\u2029\u2060\ufe0f\ufeff]")
_MOST_REWORDINGS = 3
_OWNER = 2**22 - 1  # the bits of a record's key that say whose it is, so that a person's can be removed
_ODD = np.uint64(0x9E3779B97F4A7C15)


def canonical(text: Prompt) -> bytes:
    """Without spacing, case, Unicode form, quotes or the mark that ends it. One message is its text."""
    if not isinstance(text, str):
        return b"\n".join(canonical(content) for _, content in text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
        text = _UNREAD.sub("", text).replace("\N{IDEOGRAPHIC FULL STOP}", ".")
    return text.encode().lower().translate(None, _UNREAD_ASCII).rstrip(b".!?")


@dataclass(frozen=True)
class Keys:
    """Hashes of canonical texts, as int64. Runs store them, so they must never change."""

    prompt: np.ndarray  # [prompts]
    response: np.ndarray  # [items]
    item: np.ndarray  # [items], of the prompt and the response

    @classmethod
    def of(cls, feedback: Feedback) -> Self:
        prompts, responses, keys = feedback.memo.get(cls, (None, None, None))
        if prompts is not feedback.prompts or responses is not feedback.responses:
            prompt, response = (
                _hashed(map(canonical, each)) for each in (feedback.prompts, feedback.responses)
            )
            keys = cls(prompt, response, _mixed(_mixed(prompt[feedback.item_prompt]) + response))
            keys.given_to(feedback)
        return keys

    def given_to(self, feedback: Feedback) -> Feedback:
        """`feedback`, whose texts now have these keys."""
        feedback.memo[type(self)] = (feedback.prompts, feedback.responses, self)
        return feedback


def record_keys(feedback: Feedback) -> np.ndarray:
    """A hash of who judged which texts, in any order and whatever the answer: [records] int64."""
    judged = np.append(Keys.of(feedback).item, 0)[feedback.items].sum(axis=1)
    judge = _hashed(map(str.encode, [*feedback.annotators, ""]))[feedback.annotator]
    return _mixed(_mixed(judged) + judge) & ~_OWNER | judge & _OWNER


def owned_by(keys: np.ndarray, annotators: Iterable[str]) -> np.ndarray:
    """Which `record_keys` [n] are of these annotators' records: [n] bool."""
    return np.isin(keys & _OWNER, _hashed(map(str.encode, annotators)) & _OWNER)


def trained_keys(feedback: Feedback) -> np.ndarray:
    """What a reward keeps of its training records; a ranking stands for its pairs too: [n] int64."""
    return np.unique(np.concatenate([record_keys(feedback), record_keys(feedback.pairs())]))


def prompt_keys(feedback: Feedback) -> np.ndarray:
    """[records] int64."""
    return Keys.of(feedback).prompt[feedback.prompt]


def text_numbers(feedback: Feedback) -> np.ndarray:
    """For each item, the first item that is the same text: [items]."""
    return first_alike(Keys.of(feedback).item)


def first_alike(keys: np.ndarray) -> np.ndarray:
    """For each key, the first position that holds it: [n] -> [n]."""
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    return first[index]


def prompt_groups(feedback: Feedback) -> np.ndarray:
    """A number for each prompt, equal for those that are one text or look like rewordings: [prompts].

    One person judging the very same responses under two prompts gives a rewording away, unless those are
    stock responses that many prompts have.
    """
    keys = Keys.of(feedback)
    prompt, response = first_alike(keys.prompt), first_alike(keys.response)
    prompts_of = np.bincount(response[np.unique(text_numbers(feedback))], minlength=len(response))[response]
    rare = np.append((prompts_of > 1) & (prompts_of <= _MOST_REWORDINGS), True)
    if not rare[:-1].any():
        return prompt
    linking = feedback.select(rare[feedback.items].all(axis=1))
    said = _mixed(np.append(keys.response, 0)[linking.items].sum(axis=1)) + _mixed(linking.annotator)
    own = prompt[linking.prompt]
    return first_alike(components(own, own[first_alike(said)], len(prompt)))[prompt]


def components(starts: np.ndarray, ends: np.ndarray, nodes: int) -> np.ndarray:
    """Each node's connected component, given the two ends of each edge: [edges] twice -> [nodes]."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(nodes, nodes))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def judgments(feedback: Feedback) -> np.ndarray:
    """A number for each person's judgment of a text, or PADDING: [records, width].

    An anonymous record may be anyone's, so it shares its judgments only with anonymous records of the very
    same texts.
    """
    text = first_alike(_mixed(prompt_groups(feedback)[feedback.item_prompt]) + Keys.of(feedback).response)
    texts = np.append(text, PADDING)[feedback.items]
    asked = first_alike(_mixed(texts).sum(axis=1))
    judge = np.where(feedback.annotator == ANONYMOUS, len(feedback.annotators) + asked, feedback.annotator)
    return np.where(texts == PADDING, PADDING, judge[:, None] * len(feedback.responses) + texts)


def _hashed(texts: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64).view(np.int64)


def _mixed(keys: np.ndarray) -> np.ndarray:
    """Scramble int64 keys, so that sums of them do not collide."""
    bits = keys.view(np.uint64) + _ODD
    for shift in (30, 27, 31):
        bits = (bits ^ (bits >> np.uint64(shift))) * _ODD
    return bits.view(np.int64)
