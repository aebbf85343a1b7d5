"""One member's reward as a stock `AutoModelForSequenceClassification` folder."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hetrlhf.errors import InputError
from hetrlhf.models.axes_head import AxesHead
from hetrlhf.models.backbone import Backbone
from hetrlhf.models.head import Head
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.reading import EXPORTED_READING, EXPORTED_SETTINGS
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.runs.export_text import chat_template, write_card

_PAD = "<|padding of rewards|>"


def export_reward(model: RewardModel, member: int, folder: Path) -> None:
    """Write `folder`. It takes the model's backbone and tokenizer over, so `model` is of no further use."""
    backbone = model.backbone
    if not backbone.text.causal:
        raise _refusal("an encoder's classifier reads its first token, and not the last", "a causal model")
    weight, offset = _as_affine(model.head, member, backbone)
    tokenizer = backbone.text.tokenizer
    tokenizer.chat_template = chat_template(backbone.text, ending="")
    tokenizer.model_max_length, tokenizer.padding_side = backbone.config.max_length, "right"
    _give_own_pad_token(tokenizer, backbone.model)
    classifier = _classifier(backbone.model, weight)
    classifier.config.reward_offset = offset
    setattr(
        classifier.config,
        EXPORTED_READING,
        {name: getattr(backbone.config, name) for name in EXPORTED_SETTINGS},
    )
    classifier.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    about = {"member_kind": model.member_kind, "member": model.members[member], "offset": offset}
    write_card(folder, "reward.md.jinja", backbone.text, base_model=backbone.config.name, **about)


def require_expressible(manifest: dict[str, Any]) -> None:
    """A stock decoder classifier is a linear function of the last token's state, and nothing else."""
    head, obstacles = manifest["head"], {}
    if head["settings"].get("source", head)["kind"] not in (LinearHead.kind, AxesHead.kind):
        reason = "its head is not linear in the features, as the Bayesian one is not"
        obstacles[reason] = "--model.estimator plain"
    if manifest["backbone"]["pooling"] != "last":
        reason = "it averages over the response's tokens"
        obstacles[reason] = "--model.backbone.pooling last on a causal model"
    if manifest["backbone"].get("prefix"):
        obstacles["it puts a prefix before each text"] = '--model.backbone.prefix ""'
    if manifest.get("features"):
        obstacles["it reads features from a table"] = "no data.features"
    if obstacles:
        raise _refusal("; ".join(obstacles), " and ".join(obstacles.values()))


def _refusal(reason: str, remedy: str) -> InputError:
    return InputError(
        f"a stock classifier cannot express this reward: {reason}. Use hetrlhf.reward_function(run), a "
        f"callable that TRL's GRPO and RLOO trainers take, or fit with {remedy} for a run that exports."
    )


def _as_affine(head: Head, member: int, backbone: Backbone) -> tuple[Tensor, float]:
    """A member's weights [width] and offset, read off its scores at 0 and at the unit vectors."""
    width = backbone.parts.hidden
    probes = backbone.scored(torch.cat([torch.zeros(1, width), torch.eye(width)])).double()
    unread = torch.zeros(len(probes))
    representation = Representation(probes, unread, unread.long())
    scores = copy.deepcopy(head).double()(representation, torch.arange(len(probes)), torch.tensor(member))
    return (scores[1:] - scores[0]).float(), float(scores[0])


def _give_own_pad_token(tokenizer: Any, base: Any) -> None:
    """A classifier reads the last token that is not padding, so padding must not be EOS or occur in text."""
    tokenizer.add_special_tokens({"pad_token": _PAD})
    if tokenizer.pad_token_id >= base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(tokenizer.pad_token_id + 1, mean_resizing=False)
    base.config.pad_token_id = tokenizer.pad_token_id


def _classifier(base: Any, weight: Tensor) -> Any:
    """Built around `base`, so that the weights are in memory once."""
    config = base.config
    config.id2label, config.label2id, config.problem_type = {0: "reward"}, {"reward": 0}, "regression"
    classifier = None
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        with torch.device("meta"):
            classifier = transformers.AutoModelForSequenceClassification.from_config(copy.deepcopy(config))
    if classifier is None or not isinstance(getattr(classifier, "score", None), nn.Linear):
        raise _refusal(f"transformers has no linear classifier for {config.model_type}", "another backbone")
    setattr(classifier, classifier.base_model_prefix, base)
    classifier.score = nn.Linear(len(weight), 1, bias=classifier.score.bias is not None).requires_grad_(False)
    for parameter in classifier.score.parameters():
        parameter.zero_()
    classifier.score.weight.copy_(weight)
    return classifier
