"""The confidence ellipsoid of one member's head (Eq F.1, Alg 5), and its worst cases."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hetrlhf.convex.newton import Constraint, Quadratic, ball
from hetrlhf.errors import InputError

_ROUNDING = 1e-12


@dataclass(frozen=True)
class Ellipsoid:
    """The heads within `radius` of `centre` in the norm of S, and within `bound` of the origin.

    S = axes' diag(curvature) axes + ridge I, so that a wide head needs no d x d matrix. All is float64.
    """

    centre: Tensor  # [d]
    axes: Tensor  # [rank, d], orthonormal rows
    curvature: Tensor  # [rank]
    ridge: float
    radius: float
    bound: float | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.radius < math.inf and self.ridge >= 0 and (self.bound is None or self.bound > 0)):
            raise InputError(
                "an ellipsoid's radius and ridge must not be negative; its bound must be positive"
            )

    @classmethod
    def from_matrix(
        cls, centre: Tensor, matrix: Tensor, radius: float, bound: float | None = None, ridge: float = 0.0
    ) -> Self:
        """S is `matrix` [d, d], which may be singular, plus ridge I."""
        curvature, axes = torch.linalg.eigh(matrix.double())
        kept = curvature > len(matrix) * torch.finfo(matrix.dtype).eps * curvature[-1]
        return cls(centre.double(), axes.T[kept], curvature[kept], ridge, radius, bound)

    def scaled(self, factor: float) -> Self:
        """The set of these heads times a positive `factor`."""
        bound = self.bound and factor * self.bound
        return replace(self, centre=factor * self.centre, radius=factor * self.radius, bound=bound)

    def matrix(self) -> Tensor:
        """S: [d, d]."""
        return self.axes.T * self.curvature @ self.axes + self.ridge * torch.ones_like(self.centre).diag()

    def distance(self, heads: Tensor) -> Tensor:
        """|head - centre| in the norm of S: [..., d] -> [...]."""
        offsets = heads.double() - self.centre
        return (self._products(offsets, offsets) * self._eigenvalues()).sum(-1).sqrt()

    def contains(self, heads: Tensor) -> Tensor:
        """[..., d] -> [...]."""
        return (self.distance(heads) <= self.radius) & (heads.norm(dim=-1) <= (self.bound or math.inf))

    def spread(self, directions: Tensor) -> Tensor:
        """|direction| in the norm of S^-1, infinite outside the range of S: [..., d] -> [...]."""
        energy = self._products(directions.double(), directions.double())
        if self.ridge == 0:
            energy[..., -1] *= energy[..., -1] > _ROUNDING * energy.sum(-1)
        return (energy / self._eigenvalues()).where(energy > 0, 0).sum(-1).sqrt()

    def lowest(self, directions: Tensor) -> Tensor:
        """The least value of head . direction over the set: [..., d] -> [...]."""
        directions = directions.double()
        if self.radius == 0:
            return directions @ self.centre
        if self.bound is None:
            return directions @ self.centre - self.radius * self.spread(directions)
        self.interior()
        return self._lowest_in_ball(directions, self.bound)

    def lowest_head(self, direction: Tensor) -> Tensor:
        """centre - radius S^-1 v / |v|, the head that is lowest along v, the bound aside: [d] -> [d]."""
        direction = direction.double()
        along = self.axes @ direction
        solved = (along / (self.curvature + self.ridge)) @ self.axes
        if self.ridge:
            solved += (direction - along @ self.axes) / self.ridge
        norm = (solved @ direction).sqrt()
        return self.centre - self.radius * solved / norm if norm > 0 else self.centre

    def constraints(self) -> list[Constraint]:
        quadratic = Quadratic(self.matrix(), self.centre, torch.zeros_like(self.centre))
        return [(quadratic, self.radius**2 / 2), *ball(self.centre, self.bound)]

    def interior(self) -> Tensor:
        """A head [d] strictly inside the set, which must be bounded and not empty."""
        if self.bound is None:
            if self.ridge == 0 and len(self.axes) < len(self.centre):
                raise InputError("the set is unbounded in a direction that no label covers; give it a bound")
            return self.centre
        if self.radius == 0 or self.centre.norm() < self.bound / 2:
            return self.centre
        # Shrinking the centre by ridge regression traces the best trades of one constraint for the other.
        strength = torch.logspace(-12, 12, 2000).to(self.centre)[:, None] * (self.radius / self.bound) ** 2
        kept = self._eigenvalues() / (self._eigenvalues() + strength)
        along, elsewhere = kept[:, :-1], kept[:, -1:]
        heads = elsewhere * self.centre + ((along - elsewhere) * (self.axes @ self.centre)) @ self.axes
        excesses = torch.maximum(self.distance(heads) / self.radius, heads.norm(dim=-1) / self.bound)
        if not excesses.min() < 1:
            raise InputError(f"no head in the confidence set has a norm under the bound, {self.bound:g}")
        return heads[excesses.argmin()]

    def _lowest_in_ball(self, directions: Tensor, bound: float) -> Tensor:
        """Each blend of the two constraints is an ellipsoid around the set; the tightest one is exact."""
        centres = self._products(self.centre, self.centre)
        crosses, energies = self._products(directions, self.centre), self._products(directions, directions)
        eigenvalues = self._eigenvalues() / self.radius**2

        def lowest_in_blend(share: Tensor) -> Tensor:
            own, of_ball = share[..., None] * eigenvalues, (1 - share[..., None]) / bound**2
            blend = own + of_ball
            room = (1 - (centres * own * of_ball / blend).sum(-1)).clamp(min=0)
            return (crosses * own / blend).sum(-1) - (room * (energies / blend).sum(-1)).sqrt()

        low = directions.new_zeros(directions.shape[:-1])
        width = 1.0
        while width > _ROUNDING:
            width /= 3
            left, right = lowest_in_blend(torch.stack([low + width, low + 2 * width]))
            low, width = low + width * (left < right).to(low), 2 * width
        return lowest_in_blend(low + width / 2)

    def _eigenvalues(self) -> Tensor:
        """Those of S along each axis, then the one that all other directions share: [rank + 1]."""
        return torch.nn.functional.pad(self.curvature, (0, 1)) + self.ridge

    def _products(self, first: Tensor, second: Tensor) -> Tensor:
        """The dot product, split as `_eigenvalues` is: [..., d] twice -> [..., rank + 1]."""
        along_first, along_second = first @ self.axes.T, second @ self.axes.T
        rest = ((first - along_first @ self.axes) * (second - along_second @ self.axes)).sum(-1, keepdim=True)
        return torch.cat([along_first * along_second, rest], -1)
