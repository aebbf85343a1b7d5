"""What the Bayesian head reads: a few hundred decorrelated numbers for each response."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from hetrlhf.models.overlap import OVERLAP_WIDTH
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.representation import Representation, side_by_side
from hetrlhf.runtime.products import fast_linear

_LINEAR_COMPONENTS = 128
_KERNEL_COMPONENTS = 256
_LOWER_COMPONENTS = 128
_TOPICS = 24
_CROSSED_COMPONENTS = 48  # of the linear ones
_CROSSINGS = 128
_LANDMARKS = 1024
_SAMPLED_PAIRS = 4096
_CHUNK = 1024  # items whose kernel rows fit the processor's cache
_NEGLIGIBLE = 2e-5
_INDICES = ("crossings", "embedding", "named_groups")


class FeatureMap(nn.Module):
    """Groups of features, each with a prior scale of its own.

    They are the log length; the word overlap with the prompt; principal components of the backbone's
    features; and principal components of a Gaussian kernel on them, which lets similar texts be liked
    alike where no direction describes them. Components are those of the *differences* between compared
    responses, so none is spent on what responses to one prompt have in common.

    Where prompts are embedded apart, three more let a taste depend on the prompt: its cosine with the
    response, and its principal components (topics) times the length and times the linear components.

    Where lower layers or other backbones were read, each layer's principal components are a group. A rating
    is of the prompt too, so for ratings the topics themselves are one. So is a constant, by which people of
    one taste may rate everything higher.

    An existing reward's score and each of the table's columns is then a group too, a vector by its principal
    components. With no backbone, the widest vector takes the place of its features.
    """

    centre: Tensor  # [width]
    linear: Tensor  # [width, linear]
    landmarks: Tensor  # [landmarks, width]
    kernel: Tensor  # [landmarks, kernel]
    prompt_centre: Tensor  # [width]
    length_centre: Tensor  # []
    topics: Tensor  # [width, topics]
    crossings: Tensor  # [2, crossings] int64: which topic multiplies which linear component
    lower: Tensor  # [layers, hidden, components]
    rated_topics: Tensor  # [width, topics]
    constant: Tensor  # [1, 1] for ratings, or empty
    embedding: Tensor  # [2] int64: where the backbone's features lie, if there are others
    named: Tensor  # [named width, components], from the last features
    named_groups: Tensor  # [names] int64
    start: Tensor  # [size], the slopes that give the existing score, if there is one
    shift: Tensor  # [size]
    scale: Tensor  # [size]
    limits: Tensor  # [2, size]

    def __init__(self) -> None:
        super().__init__()
        for name in FeatureMap.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64 if name in _INDICES else None))

    @property
    def groups(self) -> list[int]:
        """The size of each."""
        by_prompt = [1, self.topics.shape[1], self.crossings.shape[1]] if self.topics.numel() else []
        embedded = [self.linear.shape[1], self.kernel.shape[1]]
        further = [own.shape[1] for own in (*self.lower, self.rated_topics, self.constant) if own.numel()]
        return [1, OVERLAP_WIDTH, *embedded, *by_prompt, *further, *self.named_groups.tolist()]

    def leading(self, components: int) -> Tensor:
        """The features for a small model, with at most so many components of any vector: [n] int64."""
        groups = self.groups
        kept = [1, OVERLAP_WIDTH, components, *[0] * (len(groups) - 3 - len(self.named_groups))]
        kept += [components] * len(self.named_groups)
        parts = zip(torch.arange(sum(groups)).split(groups), kept, strict=True)
        return torch.cat([own[:most] for own, most in parts])

    @classmethod
    def fit(cls, representation: Representation, pairs: Pairs, rated: bool = False) -> Self:
        """Uses which items were compared, and not who won."""
        # In order of key, since the order of a pair's items may be its label.
        sample = pairs.spread(_SAMPLED_PAIRS).items
        sample = sample.gather(1, representation.key[sample].argsort(dim=1))
        used, index = sample.unique(return_inverse=True)
        seen = representation[used]
        fitted, layout = cls(), representation.layout
        if layout.named:
            fitted.embedding = torch.tensor([layout.embedding.start, layout.embedding.stop])
        embedded = fitted._embedded(seen.features)
        centre = embedded.mean(0)
        centred = embedded - centre
        landmarks = normalize(embedded[seen.key.argsort()[: _LANDMARKS if embedded.any() else 1]], dim=-1)
        values, vectors = _leading(_similarity(landmarks, landmarks), _LANDMARKS)
        whitening = vectors / values.sqrt()  # Nystrom: inner products then equal the kernel

        def differences(rows: Tensor) -> Tensor:
            return rows[index[:, 0]] - rows[index[:, 1]]

        def components(rows: Tensor, count: int) -> Tensor:
            compared = differences(rows)
            return _leading(compared.T @ compared, count)[1]

        linear = components(centred, _LINEAR_COMPONENTS)
        kernel = whitening @ components(_similarity(embedded, landmarks) @ whitening, _KERNEL_COMPONENTS)
        parts = {"centre": centre, "linear": linear, "landmarks": landmarks, "kernel": kernel}
        if seen.prompt is not None and (seen.prompt != seen.prompt[0]).any():
            prompts = fitted._embedded(seen.prompt)[index[:, 0]]
            prompts = prompts - (prompt_centre := prompts.mean(0))
            topics = _leading(prompts.T @ prompts, _TOPICS)[1]
            compared = differences(centred @ linear[:, :_CROSSED_COMPONENTS])
            energy = (prompts @ topics).square().T @ compared.square()
            largest = energy.flatten().argsort(descending=True, stable=True)[:_CROSSINGS]
            crossings = torch.stack([largest // max(energy.shape[1], 1), largest % max(energy.shape[1], 1)])
            parts |= {"prompt_centre": prompt_centre, "topics": topics, "crossings": crossings}
            parts["length_centre"] = seen.length.log1p().mean()
            if rated:
                parts["rated_topics"] = _leading(prompts.T @ prompts, _LINEAR_COMPONENTS)[1]
        if (further := _further_layers(seen)) is not None:
            # A middle layer has a few very large coordinates, so each is standardised.
            spreads = further.std(0, correction=0)
            scales = 1 / spreads.clamp(min=1e-3 * float(spreads.max()) + 1e-12)
            layers = [
                scale[:, None] * components(own * scale, _LOWER_COMPONENTS)
                for own, scale in zip(further.unbind(1), scales, strict=True)
            ]
            parts["lower"] = torch.stack([own[:, : min(each.shape[1] for each in layers)] for own in layers])
        if rated:
            parts["constant"] = torch.ones(1, 1)
        if layout.named:
            blocks = []
            for span in layout.named.values():
                own = seen.features[:, span]
                if own.shape[1] == 1:
                    blocks.append(torch.ones(1, 1))
                else:
                    blocks.append(
                        own[:0].T if span == layout.embedding else components(own, _LINEAR_COMPONENTS)
                    )
            parts["named"] = torch.block_diag(*blocks)
            parts["named_groups"] = torch.tensor([block.shape[1] for block in blocks])
        for name, part in parts.items():
            setattr(fitted, name, part)
        raw = fitted(seen, scaled=False)
        length, overlap, *others = (differences(raw).square().mean(0) / 2).split(fitted.groups)
        # Each group has unit variance in all. Components keep their proportions: the large ones matter more.
        variance = torch.cat([length, overlap * OVERLAP_WIDTH, *(v.sum().expand_as(v) for v in others)])
        fitted.shift, fitted.scale = raw.mean(0), variance.rsqrt().where(variance > 1e-10, 0)
        if rated:
            at = len(variance) - int(fitted.named_groups.sum()) - 1
            fitted.shift[at], fitted.scale[at] = 0, 1
        # A text far longer or stranger than any in training would otherwise score without bound.
        low, high = ((raw - fitted.shift) * fitted.scale).aminmax(dim=0)
        fitted.limits = torch.stack([low - (high - low) / 2, high + (high - low) / 2])
        if layout.existing:  # its score is kept as it is, however far out
            at = len(variance) - fitted.named.shape[1]
            fitted.scale[at] = fitted.scale[at] or 1
            fitted.limits[:, at] = torch.tensor([-torch.inf, torch.inf])
            fitted.start = torch.zeros(len(variance))
            fitted.start[at] = 1 / fitted.scale[at]
        return fitted

    def forward(self, representation: Representation, scaled: bool = True) -> Tensor:
        """[items, size]."""
        if len(representation) > _CHUNK:
            starts = range(0, len(representation), _CHUNK)
            return torch.cat([self(representation[start : start + _CHUNK], scaled) for start in starts])
        embedded = self._embedded(representation.features)
        centred = embedded - self.centre
        overlap = representation.overlap
        length, linear = representation.length.log1p()[:, None], centred @ self.linear
        groups = [
            length,
            centred.new_zeros(len(centred), OVERLAP_WIDTH) if overlap is None else overlap,
            linear,
            fast_linear(_similarity(embedded, self.landmarks), self.kernel.T),
        ]
        if self.topics.numel():
            assert representation.prompt is not None
            prompt = self._embedded(representation.prompt)
            topics = (prompt - self.prompt_centre) @ self.topics
            groups += [
                cosine_similarity(prompt, embedded)[:, None],
                topics * (length - self.length_centre),
                topics[:, self.crossings[0]] * linear[:, self.crossings[1]],
            ]
        if self.lower.numel():
            further = _further_layers(representation)
            assert further is not None
            groups += list(further.transpose(0, 1) @ self.lower)
        if self.rated_topics.numel():
            groups.append((prompt - self.prompt_centre) @ self.rated_topics)
        if self.constant.numel():
            groups.append(self.constant.expand(len(embedded), 1))
        if self.named.numel():
            groups.append(representation.features[:, -len(self.named) :] @ self.named)
        raw = torch.cat(groups, dim=1)
        return ((raw - self.shift) * self.scale).clamp(*self.limits) if scaled else raw

    def _embedded(self, features: Tensor) -> Tensor:
        """The part that stands for the text, or a column of zeros: [items, width] -> [items, embedding]."""
        part = features[:, slice(*self.embedding.tolist())] if len(self.embedding) else features
        return part if part.shape[1] else features.new_zeros(len(features), 1)


def _further_layers(representation: Representation) -> Tensor | None:
    """[items, layers, widest], filled up with zeros."""
    if representation.others is None:
        return representation.lower
    return side_by_side([own for own in (representation.lower, representation.others) if own is not None])


def _similarity(rows: Tensor, landmarks: Tensor) -> Tensor:
    """exp(-distance^2 / its mean among landmarks), on the unit sphere: [n, width] -> [n, landmarks]."""
    centre = landmarks.mean(0)
    rows, landmarks = normalize(rows, dim=-1) - centre, landmarks - centre
    squares = landmarks.square().sum(1)
    distances = rows.square().sum(1, keepdim=True) + squares - fast_linear(rows, 2 * landmarks)
    return (-distances / (2 * squares.mean()).clamp(min=1e-8)).exp()


def _leading(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` largest eigenvalues of a symmetric matrix, and their vectors; none that is negligible."""
    if not len(matrix):
        return matrix.new_zeros(0), matrix
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(matrix))
    kept = min(count, int((values > values[0] * _NEGLIGIBLE).sum()))
    vectors = vectors[:, :kept]
    return values[:kept], vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
