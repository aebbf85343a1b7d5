import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf.runtime.packing import encoded_length, make_packs
from hetrlhf.runtime.tokens import Tokens, to_bytes, to_ids

IDS = st.lists(st.integers(1, 3), max_size=9).map(to_bytes)
GROUPS = st.dictionaries(IDS, st.lists(IDS.filter(len), min_size=1, max_size=5), min_size=1, max_size=5)
ITEMS = GROUPS.map(lambda groups: [Tokens(prompt, reply) for prompt, own in groups.items() for reply in own])


@given(ITEMS, st.integers(1, 80), st.booleans())
def test_every_distinct_item_is_in_one_pass_within_the_budget(items, budget, packed):
    packs = make_packs(items, budget, packed)
    assert sorted(item for pack in packs for item in pack.items) == sorted(set(items))
    for pack in packs:
        assert len(pack.items) == 1 or pack.padding_mask().sum() <= max(
            budget + min(pack.shared[1:]), 3 * max(pack.shared)
        )


@given(ITEMS, st.integers(1, 80))
def test_every_token_sees_exactly_its_own_text_at_its_own_positions(items, budget):
    for pack in make_packs(items, budget, packed=True):
        ids, positions, visible = pack.input_ids()[0], pack.position_ids()[0], pack.visibility()
        for item, path in zip(pack.items, pack.paths, strict=True):
            text = to_ids(item.prompt + item.response).tolist()
            assert len(path) == len(text)
            for length, at in enumerate(path, 1):
                assert ids[visible[at]].tolist() == text[:length]
                assert torch.equal(positions[visible[at]], torch.arange(length))


def prefixes(items):
    texts = [tuple(to_ids(item.prompt + item.response).tolist()) for item in items]
    return len({text[:length] for text in texts for length in range(1, len(text) + 1)})


@given(ITEMS)
def test_each_distinct_prefix_is_encoded_once(items):
    (pack,) = make_packs(items, 1000, packed=True)
    assert pack.padding_mask().sum() == encoded_length(items, packed=True) == prefixes(items)


@pytest.mark.parametrize(("system", "reply"), [(0, 30), (0, 200), (300, 60), (1500, 60)])
def test_chats_of_four_turns_take_under_one_and_a_half_times_their_distinct_tokens(system, reply):
    generator = np.random.default_rng(0)

    def said(length):
        return to_bytes(generator.integers(70_000, size=length))

    opening, items = said(system), []
    for _ in range(12):
        prompt = opening
        for _ in range(4):
            prompt += said(20)
            items += [Tokens(prompt, said(reply)) for _ in range(2)]
            prompt += items[-1].response
    distinct = system + 12 * 4 * (20 + 2 * reply)
    assert (
        distinct <= sum(pack.padding_mask().sum() for pack in make_packs(items, 1024, True)) < 1.5 * distinct
    )
