import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf.data.sampler import GroupSampler
from hetrlhf.feedback.read import read_feedback

SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=20)


def with_groups(sizes):
    return read_feedback([{"prompt": str(prompt)} for prompt, size in enumerate(sizes) for _ in range(size)])


@given(SIZES, st.integers(1, 12), st.integers(1, 4), st.integers(0, 3))
def test_each_record_comes_once_and_ranks_share_the_same_steps(sizes, batch_size, ranks, epoch):
    sampler = GroupSampler(with_groups(sizes), batch_size, seed=0)
    steps = [sampler.records(epoch, step).tolist() for step in range(sampler.steps)]
    assert all(steps)
    assert sorted(np.concatenate(steps)) == list(range(sum(sizes)))
    for step, expected in enumerate(steps):
        assert (
            np.concatenate([sampler.records(epoch, step, rank, ranks) for rank in range(ranks)]).tolist()
            == expected
        )


@given(SIZES, st.integers(1, 12))
def test_a_prompt_stays_together_unless_it_is_several_steps_worth(sizes, batch_size):
    feedback = with_groups(sizes)
    sampler = GroupSampler(feedback, batch_size, seed=1)
    steps = [set(feedback.prompt[sampler.records(0, step)]) for step in range(sampler.steps)]
    for prompt, size in enumerate(sizes):
        assert size > 4 * batch_size or sum(prompt in step for step in steps) == 1
    if max(sizes) <= batch_size:
        assert sampler.steps == math.ceil(sum(sizes) / batch_size)


def test_the_order_depends_on_seed_and_epoch_alone():
    feedback = with_groups([3] * 50)
    first, second, other = (GroupSampler(feedback, 6, seed) for seed in (0, 0, 1))
    early = first.records(0, 5).tolist()
    assert first.records(2, 5).tolist() == second.records(2, 5).tolist() != early
    assert other.records(0, 5).tolist() != early


@pytest.mark.parametrize("as_text", [False, True])
def test_a_conversation_s_turns_come_in_one_step_however_the_table_orders_them(as_text):
    def prompt(chat, turn):
        said = [f"Chat {chat}, message {at}. " + "Words. " * 20 for at in range(2 * turn + 1)]
        roles = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
        return "\n".join(said) if as_text else [{"role": "system", "content": "Be kind."}, *roles]

    feedback = read_feedback([{"prompt": prompt(chat, turn)} for turn in (2, 0, 3, 1) for chat in range(12)])
    sampler = GroupSampler(feedback, 4, seed=0)
    steps = sorted(sorted(sampler.records(0, step).tolist()) for step in range(sampler.steps))
    assert steps == [list(range(chat, 48, 12)) for chat in range(12)]
