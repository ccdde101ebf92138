"""One-sided 95% limits on a loss, over seeds and test sequences. docs/explanation/verdicts.md derives them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
FEWEST_GROUPS = 10
"""Fewer show too little of the tail to bound a loss from above."""

Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A metric on one part of the data, with what shows how it would vary on other such data."""

    estimate: float
    deviations: Floats
    """From the estimate: of each group of sequences or, if `resampled`, of each resample."""
    resampled: bool = False
    elsewhere: Floats = field(default_factory=lambda: np.zeros(0))
    """The deviations in other parts of the data. They show rare losses that this part may lack."""
    sequences: int = 0
    groups: int = 0

    @classmethod
    def of(cls, scores: Floats, groups: NDArray[np.generic] | None = None) -> "Sample":
        """Take a score for each sequence. Sequences of one group are not independent."""
        deviations = scores - scores.mean()
        if groups is not None:
            sums = np.bincount(np.unique(groups, return_inverse=True)[1], weights=deviations)
            deviations = sums * len(sums) / len(scores)
        return cls(
            estimate=float(scores.mean()),
            deviations=deviations,
            sequences=len(scores),
            groups=len(deviations),
        )


def weighted_sum(terms: Sequence[tuple[float, Sample]]) -> Sample:
    """Combine samples of the same data, group by group."""
    weights, samples = np.array([weight for weight, _ in terms]), [own for _, own in terms]

    def combined(arrays: list[Floats]) -> Floats:
        shared = min(map(len, arrays))
        return weights @ np.stack([array[:shared] for array in arrays])

    return Sample(
        estimate=float(weights @ [own.estimate for own in samples]),
        deviations=combined([own.deviations for own in samples]),
        resampled=samples[0].resampled,
        elsewhere=combined([own.elsewhere for own in samples]),
        sequences=samples[0].sequences,
        groups=min(own.groups for own in samples),
    )


@dataclass(frozen=True, kw_only=True)
class Noise:
    """One source of error in a mean, and how far it alone puts each limit from the estimate."""

    source: Literal["seeds", "sequences"]
    count: int
    """How many seeds or sequences the mean is over."""
    below: float
    above: float


@dataclass(frozen=True, kw_only=True)
class Interval:
    """The true value is over `lower` with 95% confidence, and likewise under `upper`."""

    estimate: float
    noises: tuple[Noise, ...] = ()

    @property
    def lower(self) -> float:
        return self.estimate - math.hypot(*(noise.below for noise in self.noises))

    @property
    def upper(self) -> float:
        return self.estimate + math.hypot(*(noise.above for noise in self.noises))

    def as_metric(self, sign: int, level: float = 0.0) -> "Interval":
        """Add `level` to an interval on a loss, which is a metric times its `sign`."""
        turned = tuple(
            Noise(source=noise.source, count=noise.count, below=noise.above, above=noise.below)
            for noise in self.noises
        )
        return Interval(
            estimate=level + sign * self.estimate, noises=self.noises if sign > 0 else turned
        )

    def with_twice_the_seeds(self) -> "Interval":
        """Return what to expect of them, if the estimate and the seeds' spread stay as they are."""

        def doubled(noise: Noise) -> Noise:
            count = 2 * noise.count
            margin = noise.above * _t_quantile(count) / _t_quantile(noise.count) / 2**0.5
            return Noise(source="seeds", count=count, below=margin, above=margin)

        noises = (doubled(noise) if noise.source == "seeds" else noise for noise in self.noises)
        return Interval(estimate=self.estimate, noises=tuple(noises))


def mean_interval(loss: Sample, extremes: tuple[float, float] | None = None) -> Interval:
    """Bound one model's loss. `extremes` are the least and the most that a sequence can have."""
    return Interval(estimate=loss.estimate, noises=(_sequence_noise(loss, extremes),))


def difference_interval(own: Mapping[int, Sample], reference: Mapping[int, Sample]) -> Interval:
    """Bound how far the loss of `own` lies over the reference's. Each maps a seed to its sample.

    Sequences are always paired. So are seeds, if the reference has all of those in `own`.
    """
    ours = np.array([sample.estimate for sample in own.values()])
    if own.keys() <= reference.keys():
        others = [reference[seed] for seed in own]
        noises = _seed_noise(ours - [sample.estimate for sample in others])
    else:
        others = list(reference.values())
        noises = _seed_noise(ours) + _seed_noise(np.array([sample.estimate for sample in others]))
    difference = weighted_sum(
        [(1 / len(own), sample) for sample in own.values()]
        + [(-1 / len(others), sample) for sample in others]
    )
    return Interval(estimate=difference.estimate, noises=(*noises, _sequence_noise(difference)))


def student_margin(sample: Sample) -> float:
    """Return the plain t limit's distance from the estimate, or 0 if the sample shows no spread."""
    if sample.groups < 2:
        return 0.0
    error = float(sample.deviations.std(ddof=1)) / (1 if sample.resampled else sample.groups**0.5)
    return _t_quantile(sample.groups) * error


def upper_margin(sample: Sample) -> float:
    """Return how far the true mean of an unbounded loss may lie over that of two or more groups."""
    return _margin(sample.deviations, _unseen(sample.deviations, sample.elsewhere))


def _seed_noise(means: Floats) -> list[Noise]:
    """A single seed does not show its error."""
    if len(means) < 2:
        return []
    margin = _t_quantile(len(means)) * float(means.std(ddof=1)) / len(means) ** 0.5
    return [Noise(source="seeds", count=len(means), below=margin, above=margin)]


def _sequence_noise(loss: Sample, extremes: tuple[float, float] | None = None) -> Noise:
    if loss.groups < 2:
        below = above = math.inf
    elif loss.resampled:
        # The percentile limits or their mirror images, whichever are wider.
        ends = np.quantile(loss.deviations, [1 - CONFIDENCE, CONFIDENCE])
        below = above = float(abs(ends).max()) * _small_sample_factor(loss.groups)
    elif extremes:
        least, most = (extreme - loss.estimate for extreme in extremes)
        below = min(_margin(-loss.deviations, -least), -least)
        above = min(_margin(loss.deviations, most), most)
    else:
        below, above = upper_margin(weighted_sum([(-1, loss)])), upper_margin(loss)
    if loss.groups < FEWEST_GROUPS and not extremes:
        above = math.inf
    return Noise(source="sequences", count=loss.sequences, below=below, above=above)


def _unseen(deviations: Floats, elsewhere: Floats) -> float:
    """Return a deviation as large as the sample may have missed: up to twice its own, by its skew."""
    reach = float(deviations.max()) * (1 + max(_skew_of_sum(deviations), 0))
    return max(reach, float(elsewhere.max(initial=0)))


def _margin(deviations: Floats, unseen: float) -> float:
    """Return how far the true mean may lie over the sample's, by Gaffke's bound.

    That is a quantile of the mean of the sample and one `unseen` value, under random weights that
    are uniform on the simplex. A gamma distribution with the same three moments stands in for it.
    """
    from scipy.special import gammaincinv  # Slow to import, and many sweeps have no intervals.

    count, values = len(deviations), np.append(deviations, unseen)
    shift = float(values.mean())
    error = math.sqrt(float(np.square(values - shift).sum()) / (count + 1) / (count + 2))
    skew = 2 * _skew_of_sum(values - shift)
    quantile = NormalDist().inv_cdf(CONFIDENCE)
    if abs(skew) > 1e-3:
        shape = 4 / skew**2
        found = float(gammaincinv(shape, CONFIDENCE if skew > 0 else 1 - CONFIDENCE))
        quantile = abs(found - shape) / math.sqrt(shape)
    return shift + quantile * error * _small_sample_factor(count)


def _skew_of_sum(deviations: Floats) -> float:
    """It lies from -1 to 1, which it nears where one value makes all of the spread."""
    size = float(np.linalg.norm(deviations))
    return float(((deviations / size) ** 3).sum()) if size else 0.0


def _small_sample_factor(count: int) -> float:
    """Turns a normal limit from the plain variance into Student's, from the unbiased one."""
    normal = NormalDist().inv_cdf(CONFIDENCE)
    return _t_quantile(count) / normal * math.sqrt(count / (count - 1))


def _t_quantile(count: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, CONFIDENCE))
