import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf.feedback.read import read_feedback
from hetrlhf.runtime import tokens
from hetrlhf.runtime.tokens import TextEncoder, to_ids
from tests import tiny

BOS, EOS = 0, 1
TOKENIZER = tiny.tokenizer()


def encode(rows, max_length=1024):
    feedback = read_feedback(rows)
    items = TextEncoder(TOKENIZER, max_length, causal=True, read_prompt=True).encode(feedback)
    return [
        (to_ids(items[at].prompt).tolist(), to_ids(items[at].response).tolist())
        for at in feedback.items.ravel()
    ]


def plain(text):
    return TOKENIZER(text, add_special_tokens=False).input_ids


def test_swapping_a_label_changes_no_token():
    first = encode([{"prompt": "p", "chosen": "x y", "rejected": "z"}])
    assert encode([{"prompt": "p", "chosen": "z", "rejected": "x y"}]) == first[::-1]
    assert first[1] == ([BOS, *plain("p")], plain("z"))


def test_no_token_straddles_a_prompt_that_ends_in_a_space():
    assert plain("Take the train") != plain("Take the ") + plain("train")
    (first, _), (second, _) = encode([{"prompt": "Take the ", "chosen": "train", "rejected": "?"}])
    assert first == second == [BOS, *plain("Take the ")]


@pytest.mark.parametrize(("chat", "ends"), [(False, 0), (True, 1)])
def test_one_bos_and_special_strings_stay_text(chat, ends):
    text = "a<s>b</s>c"
    [(prompt, response)] = encode(
        [{"prompt": [{"role": "user", "content": text}] if chat else text, "response": text}]
    )
    assert (prompt[0], prompt.count(BOS), prompt.count(EOS)) == (BOS, 1, ends)
    assert not {BOS, EOS} & set(response)


@given(st.integers(0, 90), st.integers(0, 90), st.integers(4, 80))
def test_truncation_shortens_the_prompt_before_the_response(prompt_length, response_length, max_length):
    [(prompt, response)] = encode(
        [{"prompt": "#" * prompt_length + "?", "response": "%" * response_length}], max_length
    )
    assert len(prompt) + len(response) <= max_length
    assert response == (plain("%" * min(response_length, max_length)) or [EOS])
    if prompt_length + response_length + 3 <= max_length:
        assert len(prompt) == prompt_length + 2
    if max_length - len(response) >= 2 * max(max_length // 8, 1):
        assert [prompt[0], prompt[-1]] == [BOS, *plain("?")]


def test_a_long_prompt_is_cut_alike_for_responses_of_similar_length():
    (first, _), (second, _) = encode([{"prompt": "#" * 900, "chosen": "%" * 10, "rejected": "%" * 20}], 256)
    assert first == second


class Counting:
    """A tokenizer that counts the texts that it is given."""

    def __init__(self, tokenizer):
        self.tokenizer, self.texts = tokenizer, 0

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def __call__(self, texts, **options):
        self.texts += len(texts) if isinstance(texts, list) else 0
        return self.tokenizer(texts, **options)


def test_cached_tokens_are_reused_and_follow_the_text_and_the_tokenizer(empty_cache, monkeypatch):
    monkeypatch.setattr(tokens, "_CHARACTERS_A_CALL", 20)
    texts = ["Take the train.", "", "Travel alone.", "a</s>b", "Go to bed early.", "Rent a car."]

    def tokenised(tokenizer, texts, special_as_text=True):
        counting = Counting(tokenizer)
        encoder = TextEncoder(counting, 64, causal=True, read_prompt=True, cache_gb=1)
        ids = [to_ids(each).tolist() for each in encoder._tokenize(texts, special_as_text=special_as_text)]
        assert (
            ids == tokenizer(texts, add_special_tokens=False, split_special_tokens=special_as_text).input_ids
        )
        return counting.texts

    assert tokenised(TOKENIZER, texts) == len(texts)
    assert tokenised(copy.deepcopy(TOKENIZER), texts) == 0
    assert 0 < tokenised(TOKENIZER, [*texts[:-1], "Rent a bus."]) < len(texts)
    assert tokenised(TOKENIZER, texts, special_as_text=False) == len(texts)
    changed = copy.deepcopy(TOKENIZER)
    changed.add_tokens(["the train"])
    assert tokenised(changed, texts) == len(texts)


def test_a_template_that_writes_the_date_writes_the_same_one_every_day():
    dated = copy.deepcopy(TOKENIZER)
    dated.chat_template = "{{ strftime_now('%d %b %Y') }}"
    [prompt] = TextEncoder(dated, 64, causal=True, read_prompt=True).prompts([(("user", "?"),)])
    assert dated.decode(to_ids(prompt)) == "01 Jan 2025"
