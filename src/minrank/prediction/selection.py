"""How many heads a layer needs, and the rank of each.

A head or a direction stays if the loss, refitted without it, rises by more than noise would explain.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from minrank.prediction.descent import descend
from minrank.prediction.heads import Head
from minrank.prediction.layer import Fit, Layer, gaussian
from minrank.prediction.residuals import misfit, noise_whitening, other_link

LEVEL = 1e-3
"""The chance of reporting a direction that is not there."""

NUMBERS_PER_PARAMETER = 3
MOST_HEADS, MOST_HEADS_TIMES_WIDTH = 16, 2048

# In units of the noise, for each parameter of a head. One that fits only noise gains about 2.
_HEAD_GAIN = 6.0
_DECISIVE = 3.0
"""Past one full kernel, the weakest direction must pass its threshold this many times over."""
_SURE = 50.0
"""With few data, the curvature can put noise at up to half this many times the threshold."""

_SMALL_SAMPLE, _CLEAR_GAIN = 0.2, 10.0
_FIRST_RANK, _EQUATIONS_PER_PARAMETER = 8, 2
_NEW_SCORES, _STEPS_TO_AIM, _PATIENCE, _HOPELESS = 0.3, 3, 6, 5.0
_POWER_STEPS = 8
_ROUGH, _WORTH_GROWING, _REWEIGHT_UNDER = 1e-3, 0.04, 0.8


class Refusal(Exception):
    """The reason why a fit gives no rank."""


def direction_threshold(layer: Layer, rank: int) -> float:
    """Return the gain, over the noise, that one more direction past `rank` needs.

    Noise alone gains the top squared singular value of a Gaussian matrix of the remaining shape.
    That exceeds this with chance under LEVEL (Davidson and Szarek's bound).
    """
    p, k = layer.shape
    return float((p - rank) ** 0.5 + (k - rank) ** 0.5 + (-2 * math.log(LEVEL)) ** 0.5) ** 2


def head_threshold(layer: Layer) -> float:
    """Return the gain, over the noise, that one more head needs."""
    return _HEAD_GAIN * _head_size(layer)


def largest_rank(layer: Layer) -> int:
    """Return the largest rank that the data can determine.

    A token's output shows at most its n - 1 free weights, however wide it is.
    """
    (count, n, e), (p, k) = layer.y.shape, layer.shape
    equations = count * n * min((n - 1) / (1 + layer.causal), e, k)
    fitting = (
        r for r in range(k, 0, -1) if _EQUATIONS_PER_PARAMETER * r * (p + k - r) <= equations
    )
    return next(fitting, 1)


def _head_size(layer: Layer) -> int:
    return layer.parameters([_first_rank(layer)]) - layer.parameters([])


def _first_rank(layer: Layer) -> int:
    rank = largest_rank(layer)
    return rank if rank == layer.shape[1] else min(rank, _FIRST_RANK)


def _ridge(layer: Layer) -> float:
    """Without it, a head that fits only noise grows sharp and fits much more."""
    return math.prod(layer.shape) / 4 if layer.mixer == "softmax" else 0.0


def with_new_head(layer: Layer, heads: list[Head], goal: float, closely: bool = False) -> Fit:
    """Add a head with nearly uniform attention, and refit them all. `goal` is the loss hoped for."""
    kernel = gaussian(10 + len(heads), *layer.shape) * _NEW_SCORES / layer.shape[1]
    fit, rank = Fit(layer, [*heads, Head.full(kernel)]), _first_rank(layer)
    if layer.mixer == "linear_qk" and layer.value is None:
        # A random linear head is near a saddle, which steps of the power method leave faster.
        left = Fit(layer, heads).residual if heads else layer.targets.view_as(layer.y)
        for _ in range(_POWER_STEPS if rank == layer.shape[1] else _STEPS_TO_AIM):
            kernel = fit.correlations(left)[-1]
            fit = Fit(layer, [*heads, Head.full(kernel / kernel.norm().clamp(min=1e-300))])
    tolerance = _head_size(layer) / 20 if closely else _rough(layer)
    if rank < layer.shape[1]:
        # A full kernel would fit anything, but its first steps point at the true directions.
        fit = descend(fit, tolerance, most_steps=_STEPS_TO_AIM, ridge=_ridge(layer))
        fit = Fit(layer, [*fit.heads[:-1], fit.curvatures()[-1].truncated(fit.heads[-1], rank)])
        if fit.loss > _HOPELESS * goal:
            return fit
    return descend(fit, tolerance, goal=goal, patience=_PATIENCE, ridge=_ridge(layer))


def _rough(layer: Layer) -> float:
    return max(_head_size(layer) / 20, _ROUGH * layer.y.numel())


def _gain(fit: Fit) -> float:
    """Return what all the heads explain, over the noise."""
    return (fit.layer.targets.square().sum().item() - fit.loss) / fit.noise


def _polished(fit: Fit, goal: float = math.inf) -> Fit:
    """Fit closely enough to count heads."""
    return descend(fit, _head_size(fit.layer) / 200, goal=goal, ridge=_ridge(fit.layer))


def _settled(fit: Fit, goal: float = math.inf) -> Fit:
    """Fit closely enough to count directions."""
    return descend(fit, direction_threshold(fit.layer, 0) / 100, goal=goal)


def _clear_rank(fit: Fit, index: int) -> int:
    """Count the directions that stand out with no refit. Weaker ones are then tried one by one."""
    strengths = fit.information[index].strengths(fit.heads[index])
    for rank, strength in enumerate(strengths):
        threshold = direction_threshold(fit.layer, rank) * fit.noise
        if strength < max(threshold, min(_SURE * threshold, strengths[0] / _SURE)):
            return rank
    return len(strengths)


class Selection:
    """Takes a rough fit of one head to the heads and ranks that the data need, or raises `Refusal`."""

    def __init__(
        self, fit: Fit, groups: Tensor | None, most_heads: int, stage: Callable[[str], object]
    ) -> None:
        self.fit, self.groups, self.most_heads, self.stage = fit, groups, most_heads, stage
        self.weighting = torch.eye(fit.residual.shape[-1])
        """The fit is of Y times this, which evens out the noise."""
        self._unweighted = fit.layer
        self.tried_another_head = False

    def run(self) -> None:
        self._grow()
        self._drop_heads()
        self._choose_ranks()
        if objection := self.objection() or other_link(self.fit):
            raise Refusal(objection)
        self._require_data()

    @property
    def unexplained(self) -> float:
        """The noise in Y's own standard units, where Y has power 1."""
        return self.fit.noise * self._unweighted_residual().square().sum().item() / self.fit.loss

    def _unweighted_residual(self) -> Tensor:
        return self.fit.residual @ torch.linalg.inv(self.weighting)

    def has_path(self) -> bool:
        fit = self.fit
        if not fit.layer.path:
            return False
        without = Fit(replace(fit.layer, path=False), fit.heads)
        freedom = fit.parameters - without.parameters
        # Noise that was evened out by this fit's residuals is that much larger outside them.
        remaining = fit.residual.numel() - fit.parameters
        noise = fit.noise / max(0.5, 1 - len(self.weighting) ** 2 / remaining)
        goal = fit.loss + noise * (freedom + 5 * (2 * freedom) ** 0.5)
        return without.loss > goal and _settled(without, goal).loss > goal

    def objection(self) -> str | None:
        fit = self.fit
        if _gain(fit) < head_threshold(fit.layer):
            return "its attention explains no more of Y than chance would"
        return misfit(fit.layer.x, fit.residual, fit.parameters, self.groups, fit.shared_leverage())

    def _require_data(self) -> None:
        """In a small sample, several missed heads would pass for noise."""
        fit, count = self.fit, self.fit.layer.y.numel()
        missable = min(head_threshold(fit.layer), count)
        is_blind = missable > _SMALL_SAMPLE * count and _gain(fit) < _CLEAR_GAIN * missable
        if is_blind or count < NUMBERS_PER_PARAMETER * fit.parameters:
            raise Refusal("the sequences are too few to tell noise from further heads")

    def _grow(self) -> None:
        """Add heads until the residuals look like noise, and then until one more gains too little."""
        while True:
            self._widen()
            self._even_noise()
            if self.objection() and self._add_head(is_missed=True):
                continue
            self.fit = _polished(self.fit)
            if self.objection():
                self._even_noise()
                if objection := self.objection():
                    is_capped = len(self.fit.heads) > 1 and not self.tried_another_head
                    raise Refusal(objection + is_capped * ", and no more heads can be fitted")
            if not self._add_head(is_missed=False):
                return

    def _add_head(self, is_missed: bool) -> bool:
        """`is_missed` says that the residuals do not look like noise yet."""
        fit, layer = self.fit, self.fit.layer
        self.tried_another_head = self._has_room()
        if not self.tried_another_head:
            return False
        self.stage(f"trying {len(fit.heads) + 1} heads")
        # The noise is measured after the head is added, since until then it holds that head.
        freedom = layer.y.numel() - fit.parameters - _head_size(layer)
        gain = head_threshold(layer) / freedom
        if is_missed:
            # Other missing heads still count as noise. But a wrong model gains a little from any head.
            gain = max(gain / 2, _WORTH_GROWING)
        goal = fit.loss / (1 + gain)
        more = with_new_head(layer, fit.heads, goal, closely=not is_missed)
        if more.loss > goal:
            return False
        if layer.mixer != "softmax":
            raise Refusal("one head is too few, and a sum of linear heads does not fix their ranks")
        self.fit = more
        return True

    def _has_room(self) -> bool:
        layer, heads = self.fit.layer, len(self.fit.heads) + 1
        return (
            layer.value is None
            and heads
            <= min(self.most_heads, MOST_HEADS, MOST_HEADS_TIMES_WIDTH // layer.x.shape[-1])
            and _EQUATIONS_PER_PARAMETER * (self.fit.parameters + _head_size(layer))
            <= layer.y.numel()
        )

    def _widen(self) -> None:
        """Where full kernels are too large for the data, double each rank that is all in use."""
        layer = self.fit.layer
        most = largest_rank(layer)
        while any(rank < most for rank in self.fit.ranks):
            fit, heads = self.fit, []
            for index, head in enumerate(fit.heads):
                rank = (
                    min(2 * head.rank, most) if _clear_rank(fit, index) == head.rank else head.rank
                )
                heads.append(fit.information[index].widened(head, fit.descents[index], rank))
            if [head.rank for head in heads] == fit.ranks:
                return
            self.fit = descend(Fit(layer, heads), _rough(layer), ridge=_ridge(layer))

    def _even_noise(self) -> None:
        """Weight Y by its residuals and refit, and again while that changes the fit much."""
        while True:
            fit, layer = self.fit, self._unweighted
            whitening = noise_whitening(self._unweighted_residual(), fit.parameters)
            if whitening is not None:
                value = None if layer.value is None else layer.value @ whitening
                layer = replace(layer, y=layer.y @ whitening, value=value)
            if layer is fit.layer:
                return
            self.weighting = torch.eye(len(self.weighting)) if whitening is None else whitening
            start = Fit(layer, fit.heads)
            self.fit = descend(start, _rough(layer), ridge=_ridge(layer))
            if self.fit.loss > _REWEIGHT_UNDER * start.loss:
                return

    def _drop_heads(self) -> None:
        """Two heads that were added early may have come to share the work of one."""
        while len((fit := self.fit).heads) > 1:
            self.stage(f"trying {len(fit.heads) - 1} of {len(fit.heads)} heads")
            costs = fit.costs_of_dropping()
            others = [h for i, h in enumerate(fit.heads) if i != costs.index(min(costs))]
            goal = fit.loss + head_threshold(fit.layer) * fit.noise
            fewer = _polished(Fit(fit.layer, others), goal)
            if fewer.loss > goal:
                return
            self.fit = fewer

    def _choose_ranks(self) -> None:
        self.stage("testing ranks")
        self._even_noise()
        fit, layer = self.fit, self.fit.layer
        heads = [
            fit.information[index].truncated(head, _clear_rank(fit, index))
            for index, head in enumerate(fit.heads)
        ]
        self.fit = _settled(Fit(layer, heads))
        seen: list[list[int]] = []
        while self.fit.ranks not in seen:
            seen.append(self.fit.ranks)
            margins = [self._adjust(index) for index in range(len(heads))]
            if len(heads) == 1:
                break
        if largest_rank(layer) in self.fit.ranks and largest_rank(layer) < layer.shape[1]:
            raise Refusal(
                f"its rank is {largest_rank(layer)} or more, which is all that so few sequences can show"
            )
        if (len(heads) > 1 or largest_rank(layer) < layer.shape[1]) and min(margins) < _DECISIVE:
            raise Refusal(
                "its directions fade into the noise with no gap, so their count is unclear"
            )

    def _adjust(self, index: int) -> float:
        """Settle one head's rank. Return how many times its weakest direction passes the threshold."""
        while self._try_more(index):
            pass
        while (margin := self._try_fewer(index)) is None:
            pass
        return margin

    def _try_fewer(self, index: int) -> float | None:
        """Drop the weakest direction, or else return its margin."""
        fit, head = self.fit, self.fit.heads[index]
        if not head.rank:
            return math.inf
        curvature = fit.information[index]
        threshold = direction_threshold(fit.layer, head.rank - 1) * fit.noise
        goal = fit.loss + _DECISIVE * threshold
        fewer = self._with(index, curvature.truncated(head, head.rank - 1), goal)
        if (margin := (fewer.loss - fit.loss) / threshold) > 1:
            return margin
        self.fit = fewer
        return None

    def _try_more(self, index: int) -> bool:
        fit, head = self.fit, self.fit.heads[index]
        if head.rank >= largest_rank(fit.layer):
            return False
        wider = fit.information[index].widened(head, fit.descents[index], head.rank + 1)
        goal = fit.loss - direction_threshold(fit.layer, head.rank) * fit.noise
        if (more := self._with(index, wider, goal)).loss < goal:
            self.fit = more
        return more.loss < goal

    def _with(self, index: int, head: Head, goal: float) -> Fit:
        heads = [head if i == index else other for i, other in enumerate(self.fit.heads)]
        return _settled(Fit(self.fit.layer, heads), goal)
