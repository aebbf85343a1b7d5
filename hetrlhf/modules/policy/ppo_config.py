"""PPO's settings."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hetrlhf.convex.confidence import checked_level
from hetrlhf.errors import InputError
from hetrlhf.functional.numerics import Alpha, checked_alpha
from hetrlhf.models.members import find_member
from hetrlhf.runs.manifest import read_manifest
from hetrlhf.training.hyperparameters import require_at_least

EACH_MEMBER = "each"
MOST_POLICIES = 32


@dataclass
class RewardConfig:
    """What the policy is after. With none of member, alpha and rule, each cluster gets a policy.

    Args:
        run: a reward run's folder.
        member: an annotator, cluster or axis (Alg 1, 5, 6); or `each`, for a policy for every member (Alg 2).
        alpha: aggregate all members (Alg 4): -inf is the worst-off member's reward, 0 the mean, inf the best.
        rule: aggregate by this function of rewards [..., members] and weights [members] instead.
        pessimism: by default, texts unlike those judged are marked down. A confidence level, such as 0.9,
            also takes the worst weights in the confidence set; 0 takes rewards as they are.
        anchor_samples: an aggregate, or a reward at a pessimism level, is measured from the reference's
            responses to the same prompt. Each rollout on a prompt adds this many, until it has 256.
        missing_eos_penalty: taken from the score of a response that does not end within max_new_tokens.
        length_penalty: taken from the score for each token.
    """

    run: str | None = None
    member: str | int | None = None
    alpha: Alpha | None = None
    rule: Callable[[Tensor, Tensor], Tensor] | None = None
    pessimism: float | None = None
    anchor_samples: int = 32
    missing_eos_penalty: float = 1.0
    length_penalty: float = 0.0

    def __post_init__(self) -> None:
        if sum(choice is not None for choice in (self.member, self.alpha, self.rule)) > 1:
            raise InputError("give only one of model.reward.member, model.reward.alpha and model.reward.rule")
        if self.alpha is not None:
            checked_alpha(self.alpha)
        if self.pessimism:
            checked_level(self.pessimism)
        require_at_least(self, "model.reward", anchor_samples=1, missing_eos_penalty=0, length_penalty=0)

    def followed_members(self) -> list[int | None]:
        """The member of the reward run that each policy follows; None is all together. No model is loaded."""
        if self.run is None:
            raise InputError("PPO needs --model.reward.run, the folder of a reward run")
        manifest = read_manifest(self.run)
        members, kind = manifest["members"], manifest["member_kind"]
        if self.alpha is not None or self.rule is not None:
            return [None]
        if self.member is None and len(members) > 1 and kind != "cluster":
            raise InputError(
                f"{self.run} has a reward for each {kind}: choose one with --model.reward.member, "
                "or aggregate them with --model.reward.alpha"
            )
        if self.member is not None and (self.member != EACH_MEMBER or EACH_MEMBER in members):
            return [find_member(str(self.member), members, manifest["annotators"])]
        if len(members) > MOST_POLICIES:
            raise InputError(
                f"{self.run} has {len(members):,} members, and a run trains up to {MOST_POLICIES} policies"
            )
        return list(range(len(members)))


@dataclass
class RolloutConfig:
    """A rollout is `samples` responses to each of `data.batch_size` prompts.

    Args:
        samples: responses to each prompt; each is judged against the others.
        max_new_tokens: the longest response.
        temperature: of the sampling, and so of the policy and the reference that training sees.
    """

    samples: int = 4
    max_new_tokens: int = 48
    temperature: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(self, "model.rollout", samples=1, max_new_tokens=1, temperature=1e-3)


@dataclass
class UpdateConfig:
    """A rollout gives `epochs` x `minibatches` steps.

    Args:
        epochs: passes over each rollout.
        minibatches: steps in each pass.
        clip: how far a token's probability ratio may move from 1 and still gain.
        value_clip: the same for a value.
        value_weight: the value loss's weight.
        gamma: the discount.
        lam: GAE's lambda.
    """

    epochs: int = 2
    minibatches: int = 1
    clip: float = 0.2
    value_clip: float = 0.2
    value_weight: float = 0.1
    gamma: float = 1.0
    lam: float = 0.95

    def __post_init__(self) -> None:
        require_at_least(self, "model.update", epochs=1, minibatches=1, gamma=0, lam=0)
        require_at_least(self, "model.update", clip=0, value_clip=0, value_weight=0)
        if max(self.gamma, self.lam) > 1:
            raise InputError("model.update.gamma and model.update.lam are at most 1")


@dataclass
class KLConfig:
    """The penalty on leaving the reference.

    Args:
        beta: its coefficient, to begin with.
        target: the KL of a response, in nats, that beta is steered to; null keeps beta fixed. It is
            lowered to the log of the number of responses that were judged, unless pessimism is 0.
        horizon: in episodes; beta changes by at most a fifth over this many, or in one rollout.
    """

    beta: float = 0.05
    target: float | None = 6.0
    horizon: int = 64

    def __post_init__(self) -> None:
        require_at_least(self, "model.kl", beta=0, horizon=1, target=1e-6)
