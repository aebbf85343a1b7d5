import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf.functional import ppo
from hetrlhf.functional.likelihoods import comparison_loss, opinion_loss
from hetrlhf.functional.tokens import sample_tokens, token_log_probabilities

SEEDS = st.integers(0, 2**31)
MASK = torch.tensor([[True, True, True], [True, False, False]])


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(SEEDS, st.floats(0.2, 3))
def test_log_probabilities_and_their_gradient_are_those_of_cross_entropy(seed, temperature):
    logits, targets, weights = (
        normal(seed, 5, 9).requires_grad_(),
        torch.tensor([0, 8, 3, 3, 1]),
        normal(1, 5),
    )
    ours = token_log_probabilities(logits, targets, temperature)
    theirs = -torch.nn.functional.cross_entropy(logits / temperature, targets, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(side @ weights, logits) for side in (ours, theirs)))


def test_rare_tokens_keep_their_digits_from_bf16_logits():
    logits = (normal(0, 40, 50_000) * 5).bfloat16()
    rarest = logits.argmin(-1)
    exact = logits.double().log_softmax(-1)[range(40), rarest]
    found = token_log_probabilities(logits, rarest)
    assert found.dtype == torch.float32
    assert (
        (found - exact).abs().max() < 1e-4 < (logits.log_softmax(-1)[range(40), rarest] - exact).abs().max()
    )


@given(SEEDS, st.sampled_from([3, 256, 700]), st.floats(0.3, 2))
def test_a_sample_is_the_token_at_its_quantile(seed, size, temperature):
    logits, uniforms = normal(seed, 20, size) * 3, normal(seed + 1, 20).sigmoid()
    expected = ((logits / temperature).softmax(-1).cumsum(-1) <= uniforms[:, None]).sum(-1)
    assert sample_tokens(logits, uniforms, temperature).tolist() == expected.tolist()


def test_an_impossible_token_is_never_drawn():
    logits = torch.full((2, 600), -torch.inf)
    logits[:, 300:302] = 0
    assert sample_tokens(logits, torch.tensor([0.0, 1.0])).tolist() == [300, 301]


def test_the_score_lands_on_the_last_real_token():
    rewards = ppo.token_rewards(torch.tensor([5.0, 7.0]), torch.tensor([[1.0, 2, 3], [4, 9, 9]]), MASK, 0.5)
    assert rewards.tolist() == [[-0.5, -1, 3.5], [5, 0, 0]]


@given(SEEDS, st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_discounted_sums_of_errors(seed, gamma, lam):
    rewards, values = normal(seed, 2, 2, 3)
    found = ppo.generalised_advantages(rewards, values, MASK, gamma, lam)
    for row, length in enumerate((3, 1)):
        ahead = [*values[row, 1:length].tolist(), 0]
        errors = [float(rewards[row, t] + gamma * ahead[t] - values[row, t]) for t in range(length)]
        expected = [sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(3)]
        assert found[row].tolist() == pytest.approx(expected)


def test_whitening_ignores_padding():
    found = ppo.whiten(torch.tensor([[1.0, 3, 1], [3, 100, -50]]), MASK)
    torch.testing.assert_close(found, torch.tensor([[-1.0, 1, -1], [1, 0, 0]]))


def test_clipping_by_hand():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2, 2, -2])
    assert ppo.clipped_policy_loss(ratios.log(), advantages, 0.2).tolist() == pytest.approx(
        [-2.4, 3, -1, 1.6]
    )
    losses = ppo.clipped_value_loss(torch.tensor([1.0, -1]), torch.zeros(2), torch.ones(2), 0.2)
    assert losses.tolist() == pytest.approx([0.32, 2])


def test_beta_moves_towards_its_target_by_at_most_a_fifth():
    assert [ppo.adapted_beta(1, kl, 2, 0.5) for kl in (0, 2.2, 50)] == pytest.approx([0.9, 1.05, 1.1])


def test_a_sample_is_measured_against_the_others():
    assert ppo.against_other_samples(torch.tensor([[1.0, 2, 6]])).tolist() == [[-3, -1.5, 4.5]]
    assert ppo.against_other_samples(torch.tensor([[4.0]])).tolist() == [[4]]


@given(SEEDS, st.floats(0, 1))
def test_an_opinion_on_two_answers_is_a_soft_comparison(seed, share):
    scores = normal(seed, 3).requires_grad_()
    loss = opinion_loss(scores, torch.tensor([share, 1 - share, math.nan], dtype=torch.float64))
    expected = comparison_loss(scores[0] - scores[1], torch.tensor(share, dtype=torch.float64))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(side, scores) for side in (loss, expected)))
