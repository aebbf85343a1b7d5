"""A first guess at the clusters that runs no layer of the model, so that ClusterDPO does not start blind."""

import torch

from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.backbone import describe
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.groups import fit_groups
from hetrlhf.runtime.tokens import to_ids
from hetrlhf.training.bank import TokenBank


@torch.no_grad()
def clusters_by_words(bank: TokenBank, feedback: Feedback, count: int, seed: int) -> dict[str, int]:
    """Each training annotator's cluster as `compare` would find it, on responses' mean token embeddings."""
    records = feedback.part(TRAIN)
    embed = bank.backbone.model.get_input_embeddings()
    features = [embed(torch.tensor(to_ids(item.response))).mean(0) for item in bank.tokens_of(records)]
    records = records.compact()
    training = Training(describe(records, torch.stack(features)), records)
    head = training.personal(seed=seed)
    _, cluster = fit_groups(head, training.basis(head), training.pairs, count)
    return {name: own for name, own in zip(records.annotators, cluster.tolist(), strict=True) if own >= 0}
