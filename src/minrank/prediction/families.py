"""Fits each family of mixers roughly, and takes the closest to its answer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from minrank.prediction import Family, FamilyChoice
from minrank.prediction.descent import Unsettled
from minrank.prediction.heads import Head
from minrank.prediction.layer import Fit, Layer, gaussian
from minrank.prediction.operator import fit_operator
from minrank.prediction.problem import Problem
from minrank.prediction.residuals import misfit, noise_whitening
from minrank.prediction.selection import (
    NUMBERS_PER_PARAMETER,
    Refusal,
    Selection,
    direction_threshold,
    head_threshold,
    with_new_head,
)
from minrank.prediction.spectrum import KernelEstimate, Spectrum, detectable_spike, draws_for

_AS_CLOSE = 1.01
_LEAST_F_RATIO = 6.0
_BEATEN = "another family comes closer"


@dataclass(kw_only=True)
class Attempt:
    family: Family
    causal: bool
    unexplained: float
    """The fraction of Y's variance that the fit leaves, corrected for its number of parameters."""
    objection: str | None = _BEATEN
    fit: Fit | None = None
    """For attention."""
    spectra: list[Spectrum] = field(default_factory=list)
    """One for each head, by falling rank."""
    linear_path: bool = False
    weakest_head: float | None = None

    @property
    def name(self) -> str:
        return f"causal {self.family}" if self.causal else self.family


class Progress(tqdm):
    """Counts passes over the data, once a fit has gone on for some seconds. Their total is unknown."""

    # The monitor is a thread, and `find` forks workers afterwards.
    monitor_interval = 0

    def __init__(self) -> None:
        form = "predict: {desc}, {n} passes in {elapsed}"
        super().__init__(
            desc="fitting", bar_format=form, delay=2, miniters=1, leave=False, disable=None
        )

    def stage(self, name: str) -> None:
        self.set_description_str(name, refresh=False)


def attempts(
    problem: Problem, mixer: FamilyChoice, causal: bool | None, most_heads: int
) -> list[Attempt]:
    """Return all that was tried, closest first. At most one has no objection."""
    with Progress() as progress:
        tried = _rough_fits(problem, mixer, causal, progress)
        softmax = next((own for own in tried if own.family == "softmax"), None)
        for own in tried:
            # More heads may yet bring softmax closer than the rest.
            if own is softmax or _is_close(own, tried):
                if own.fit:
                    _select(
                        own, Selection(own.fit, problem.groups, most_heads, progress.stage), problem
                    )
                else:
                    _test_operator(own, problem)
                if not own.objection and _is_close(own, tried):
                    break
                own.objection = own.objection or _BEATEN
    return sorted(tried, key=lambda own: own.unexplained)


def _is_close(attempt: Attempt, tried: list[Attempt]) -> bool:
    """A closer fit shows that this one leaves signal, whatever its residuals look like."""
    return attempt.unexplained <= _AS_CLOSE * min(own.unexplained for own in tried)


def _rough_fits(
    problem: Problem, mixer: FamilyChoice, causal: bool | None, progress: Progress
) -> list[Attempt]:
    """Fit one head of each kind. A fit ends early when it cannot catch up with an earlier one."""
    tried: list[Attempt] = []
    rival = math.inf
    for layer in () if mixer == "fixed_operator" else _layers(problem, mixer, causal, progress):
        progress.stage(f"trying {layer.mixer}")
        fit = with_new_head(layer, [], goal=rival * layer.y.numel())
        tried.append(
            Attempt(family=layer.mixer, causal=layer.causal, unexplained=fit.noise, fit=fit)
        )
        rival = min(rival, fit.noise)
    count, n, e = problem.y.shape
    affordable = problem.value is None and count * e >= NUMBERS_PER_PARAMETER * (n + e)
    if mixer == "fixed_operator" or (mixer == "auto" and affordable):
        # It needs no mask: a triangular one is fitted like any other.
        noise = fit_operator(problem.x, problem.y, rival).noise
        tried.append(Attempt(family="fixed_operator", causal=False, unexplained=noise))
    return sorted(tried, key=lambda own: own.unexplained)


def _layers(
    problem: Problem, mixer: FamilyChoice, causal: bool | None, progress: Progress
) -> Iterator[Layer]:
    layer = Layer(
        x=problem.x,
        y=problem.y,
        mixer="softmax",
        causal=False,
        biases=problem.value is None,
        value=problem.value,
        tick=progress.update,
    )
    if NUMBERS_PER_PARAMETER * layer.parameters([layer.shape[1]]) > layer.y.numel():
        layer = replace(layer, path=False)
    masks = [False, True] if causal is None else [causal]
    # The mask under which uniform attention does better is the likelier one.
    uniform = [Head.full(torch.zeros(layer.shape))]
    masks.sort(key=lambda mask: Fit(replace(layer, causal=mask), uniform).loss)
    for family in ("softmax", "linear_qk"):
        if mixer in ("auto", family):
            yield from (replace(layer, mixer=family, causal=mask) for mask in masks)


def _select(attempt: Attempt, selection: Selection, problem: Problem) -> None:
    try:
        selection.run()
        attempt.objection, attempt.linear_path = None, selection.has_path()
    except Refusal as refusal:
        attempt.objection = str(refusal)
    except Unsettled:
        attempt.objection = "the fit did not converge"
    attempt.fit, attempt.unexplained = selection.fit, selection.unexplained
    if attempt.objection:
        return
    fit, layer = selection.fit, selection.fit.layer
    if selection.tried_another_head and layer.mixer == "softmax":
        attempt.weakest_head = attempt.unexplained * head_threshold(layer) / layer.y.numel()
    trades_scale = layer.mixer == "linear_qk" and layer.value is None
    scale = _size_of_value(fit.value, problem, selection.weighting) if trades_scale else 1.0
    to_user = partial(_kernel_in_user_units, problem.x_map, scale)
    spectra = [_estimate(fit, index).spectrum(to_user) for index in range(len(fit.heads))]
    attempt.spectra = sorted(spectra, key=lambda spectrum: -spectrum.rank)


def _estimate(fit: Fit, index: int) -> KernelEstimate:
    head, curvature, (p, k) = fit.heads[index], fit.information[index], fit.layer.shape
    last = min(head.rank, k - 1)
    return KernelEstimate(
        rank=head.rank,
        kernel=head.kernel + curvature.step(fit.descents[index]),
        errors=curvature.errors(fit.noise**0.5 * gaussian(2, draws_for(k), p, k).double()),
        detectable=detectable_spike(direction_threshold(fit.layer, last), p - last, k - last),
    )


def _kernel_in_user_units(x_map: Tensor, scale: float, kernel: Tensor) -> Tensor:
    return scale * x_map @ kernel[..., : x_map.shape[1], : x_map.shape[1]] @ x_map.T


def _size_of_value(value: Tensor, problem: Problem, weighting: Tensor) -> float:
    """Return the typical norm of a column of V, in the user's units."""
    to_user = torch.linalg.pinv(problem.y_map @ weighting.double())
    value = problem.x_map @ value[: problem.x.shape[-1]].double() @ to_user
    return value.square().sum(0).mean().sqrt().item()


def _test_operator(attempt: Attempt, problem: Problem) -> None:
    fit, weighting = fit_operator(problem.x, problem.y, math.inf), torch.eye(problem.y.shape[-1])
    attempt.unexplained, count = fit.noise, problem.y.numel()
    if count * (1 - fit.noise) < (_LEAST_F_RATIO - 1) * fit.parameters * fit.noise:
        attempt.objection = "it explains no more of Y than chance would"
        return
    if (whitening := noise_whitening(fit.residual, fit.parameters)) is not None:
        weighting = whitening.float()
        fit = fit_operator(problem.x, problem.y @ weighting, math.inf)
    attempt.objection = misfit(problem.x, fit.residual.float(), fit.parameters, problem.groups)
    if not attempt.objection and not fit.converged:
        attempt.objection = "the fit did not converge"
    if not attempt.objection:
        scale = _size_of_value(fit.value, problem, weighting)
        attempt.spectra = [fit.estimate().spectrum(lambda matrix: scale * matrix)]
