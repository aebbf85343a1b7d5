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
    policy: Policy,
    reward: RewardModel | None,
    prompts: list[Prompt],
    samples: int,
    new_tokens: int,
    seed: int,
) -> dict[str, Any]:
    """Each policy's KL, length and EOS rate; and each member of `reward` under the policy that serves it."""
    sums: dict[int, dict[str, Any]] = defaultdict(lambda: defaultdict(float))
    cut = 0
    for chunk in chunks(list(range(len(prompts))), samples):
        own = [prompts[at] for at in chunk]

        def draw(member: int, chunk: list[int] = chunk, own: list[Prompt] = own) -> Samples:
            return sample(
                policy, own, samples, new_tokens, [[seed, member == REFERENCE, at] for at in chunk], member
            )

        before = draw(REFERENCE)
        cut += sum(item.truncated for item in before.items[::samples])
        anchor = _rewards(reward, before) if reward else None
        for member in (REFERENCE, *range(len(policy.members))):
            drawn = before if member == REFERENCE else draw(member)
            ratios = (
                torch.zeros(len(drawn.items))
                if member == REFERENCE
                else log_ratios(policy, drawn.items, member)
            )
            for name, values in sample_metrics(drawn, ratios).items():
                sums[member][name] += float(values.mean(1).sum())
            if reward and anchor is not None and member != REFERENCE:
                sums[member]["outcomes"] += _outcomes(_rewards(reward, drawn), anchor)
    report_cut_prompts(policy, cut)

    def described(member: int) -> dict[str, float]:
        return {name: total / len(prompts) for name, total in sums[member].items() if name != "outcomes"}

    policies = {name: described(member) for member, name in enumerate(policy.members)}
    metrics = {
        "prompts": len(prompts),
        "samples": samples,
        "reference": described(REFERENCE),
        "policies": policies,
    }
    if reward is None:
        return metrics
    served = _serving_policies(policy, reward)
    means = torch.stack([sums[own]["outcomes"][:, at] for at, own in enumerate(served)]) / len(prompts)
    members = {
        name: _member_metrics(row, len(prompts)) | {"policy": policy.members[own]}
        for name, row, own in zip(reward.members, means.tolist(), served, strict=True)
    }
    shares = reward.member_weights().tolist()
    overall = {
        metric: float(np.dot(shares, [each[metric] for each in members.values()]))
        for metric in ("reward", "reference_reward", "gain", "win_rate")
    }
    worst = min(
        (name for name, share in zip(members, shares, strict=True) if share), key=lambda n: members[n]["gain"]
    )
    return (
        metrics | overall | {"worst_member": worst, "worst_gain": members[worst]["gain"], "members": members}
    )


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


def _member_metrics(means: list[float], prompts: int) -> dict[str, Any]:
    new, old, square, win_rate = means
    gain = new - old
    reach = (
        stdtrit(prompts - 1, 0.975) * (max(square - gain**2, 0) / (prompts - 1)) ** 0.5
        if prompts > 1
        else None
    )
    interval = None if reach is None else [gain - float(reach), gain + float(reach)]
    return {
        "reward": new,
        "reference_reward": old,
        "gain": gain,
        "gain_interval": interval,
        "win_rate": win_rate,
    }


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
