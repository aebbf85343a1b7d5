import torch
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf.runtime.packing import encoded_length, make_packs
from hetrlhf.runtime.tokens import Tokens, count, to_bytes, to_ids

IDS = st.lists(st.integers(1, 3), max_size=9).map(to_bytes)
GROUPS = st.dictionaries(IDS, st.lists(IDS.filter(len), min_size=1, max_size=5), min_size=1, max_size=5)
ITEMS = GROUPS.map(lambda groups: [Tokens(prompt, reply) for prompt, own in groups.items() for reply in own])


@given(ITEMS, st.integers(1, 80), st.booleans())
def test_every_distinct_item_is_in_one_pass_within_the_budget(items, budget, packed):
    packs = make_packs(items, budget, packed)
    assert sorted(item for pack in packs for item in pack.items) == sorted(set(items))
    for pack in packs:
        assert len(pack.items) == 1 or pack.padding_mask().sum() <= max(
            budget, 2 * count(pack.items[0].prompt)
        )


@given(ITEMS, st.integers(1, 80))
def test_a_response_sees_exactly_its_own_text_at_its_own_positions(items, budget):
    for pack in make_packs(items, budget, packed=True):
        ids, positions, visible = pack.input_ids()[0], pack.position_ids()[0], pack.visibility()
        for item, span in zip(pack.items, pack.response_spans, strict=True):
            text = to_ids(item.prompt + item.response).tolist()
            for length, at in enumerate(range(span.start, span.stop), count(item.prompt) + 1):
                assert ids[visible[at]].tolist() == text[:length]
                assert torch.equal(positions[visible[at]], torch.arange(length))


@given(ITEMS)
def test_a_prompt_is_encoded_once_when_its_group_fits(items):
    expected = sum(map(count, {item.prompt for item in items})) + sum(
        count(item.response) for item in set(items)
    )
    assert sum(pack.padding_mask().sum() for pack in make_packs(items, 60, packed=True)) == expected
    assert encoded_length(items, packed=True) == expected
