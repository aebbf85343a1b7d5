"""A first guess at the clusters that runs no layer of the model, so that ClusterDPO does not start blind."""

import torch

from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.backbone import describe
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.clustering import fit_clusters
from hetrlhf.models.pairs import Pairs
from hetrlhf.runtime.tokens import to_ids
from hetrlhf.training.bank import TokenBank


@torch.no_grad()
def clusters_by_words(bank: TokenBank, feedback: Feedback, count: int, seed: int) -> dict[str, int]:
    """Each training annotator's cluster as `compare` would find it, on responses' mean token embeddings."""
    records = feedback.part(TRAIN)
    embed = bank.backbone.model.get_input_embeddings()
    texts = (torch.tensor(to_ids(item.response)).to(embed.weight.device) for item in bank.tokens_of(records))
    features = [embed(ids).mean(0).cpu() for ids in texts]
    records = records.compact()
    representation = describe(records, torch.stack(features))
    head = fit_bayesian_head(representation, records, seed=seed)
    cluster = fit_clusters(
        head, head.scorer(representation), Pairs.of(records), head.means[:-1], count
    ).cluster
    return {name: own for name, own in zip(records.annotators, cluster.tolist(), strict=True) if own >= 0}
