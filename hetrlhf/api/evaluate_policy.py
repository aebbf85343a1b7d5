"""Who gains and who loses when a policy replaces its reference."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from hetrlhf.api.sampling_options import chunks, report_cut_prompts
from hetrlhf.feedback.records import Prompt
from hetrlhf.models.members import largest_member
from hetrlhf.models.policy import REFERENCE, Policy
from hetrlhf.models.policy.outcomes import log_ratios, sample_metrics
from hetrlhf.models.policy.sampling import Samples, sample
from hetrlhf.models.reward import RewardModel


@torch.no_grad()
def policy_metrics(
    policy: Policy, reward: RewardModel | None, prompts: list[Prompt], count: int, new_tokens: int, seed: int
) -> dict[str, Any]:
    """Each policy's KL, length and EOS rate; and each member of `reward` under the policy that serves it."""
    sums: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    outcomes: dict[int, Tensor] = {}
    cut = 0
    for chunk in chunks(list(range(len(prompts))), count):
        for member in (REFERENCE, *range(len(policy.members))):
            seeds = [[seed, member == REFERENCE, at] for at in chunk]
            drawn = sample(policy, [prompts[at] for at in chunk], count, new_tokens, seeds, member)
            rewards = _rewards(reward, drawn) if reward else torch.zeros(0)
            if member == REFERENCE:
                before, ratios = rewards, torch.zeros(len(drawn.items))
                cut += sum(item.truncated for item in drawn.items[::count])
            else:
                ratios = log_ratios(policy, drawn.items, member)
                if reward:
                    outcomes[member] = outcomes.get(member, 0) + _outcomes(rewards, before)
            for name, values in sample_metrics(drawn, ratios).items():
                sums[member][name] += float(values.mean(1).sum())
    report_cut_prompts(policy, cut)
    reference, *means = ({name: own[name] / len(prompts) for name in own} for own in sums.values())
    policies = dict(zip(policy.members, means, strict=True))
    metrics = {"prompts": len(prompts), "samples": count, "reference": reference, "policies": policies}
    return metrics | (_gains(policy, reward, outcomes, len(prompts)) if reward else {})


def _gains(policy: Policy, reward: RewardModel, outcomes: dict[int, Tensor], prompts: int) -> dict[str, Any]:
    """Overall, for the worst-off member and for each. `outcomes` has each policy's `_outcomes`."""
    members, shares = {}, reward.member_weights().tolist()
    for at, (name, own) in enumerate(zip(reward.members, _serving_policies(policy, reward), strict=True)):
        members[name] = _member_metrics(outcomes[own][:, at], prompts) | {"policy": policy.members[own]}
    scales = np.array(reward.head.scales or [1.0] * len(members))
    units = {"reward": scales, "reference_reward": scales, "gain": scales, "win_rate": 1}
    compared = {name: np.array([own[name] for own in members.values()]) * units[name] for name in units}
    overall = {metric: float(np.dot(shares, values)) for metric, values in compared.items()}
    worst = reward.members[np.where(shares, compared["gain"], np.inf).argmin()]
    return overall | {"worst_member": worst, "worst_gain": members[worst]["gain"], "members": members}


def _outcomes(new: Tensor, old: Tensor) -> Tensor:
    """Sums over prompts of the reward, the reference's, the squared gain and the win rate: [4, members]."""
    ordered = old.sort(-1).values
    beaten = torch.searchsorted(ordered, new) + torch.searchsorted(ordered, new, right=True)  # a tie is half
    wins = beaten.double().mean(-1) / (2 * old.shape[-1])
    return torch.stack([new.mean(-1), old.mean(-1), (new - old).mean(-1).square(), wins]).sum(1)


def _rewards(reward: RewardModel, drawn: Samples) -> Tensor:
    """[prompts, members, samples]."""
    rewards = reward.head.anchored_rewards(reward.represent_samples(drawn.prompts, drawn.texts))
    return rewards.double().unflatten(0, drawn.finished.shape).mT.contiguous()


def _member_metrics(outcomes: Tensor, prompts: int) -> dict[str, Any]:
    new, old, square, wins = (outcomes / prompts).tolist()
    gain, interval = new - old, None
    if prompts > 1:
        reach = float(stdtrit(prompts - 1, 0.975)) * (max(square - gain**2, 0) / (prompts - 1)) ** 0.5
        interval = [gain - reach, gain + reach]
    return {"reward": new, "reference_reward": old, "gain": gain, "gain_interval": interval, "win_rate": wins}


def _serving_policies(policy: Policy, reward: RewardModel) -> list[int]:
    """For each member: the policy of most of its annotators, else of its name, else the largest."""
    votes: list[Counter[int]] = [Counter() for _ in reward.members]
    for annotator, member in reward.annotators.items():
        if annotator in policy.annotators and member >= 0:
            votes[member][policy.annotators[annotator]] += 1
    largest = largest_member(policy.annotators)
    by_name = {name: index for index, name in enumerate(policy.members)}
    return [
        own.most_common(1)[0][0] if own else by_name.get(name, largest)
        for own, name in zip(votes, reward.members, strict=True)
    ]
