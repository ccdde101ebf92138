"""One model's fit to one text, stored stage by stage. It gives layers for any fraction of the cache."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, uint8

from minrank.pretrained.attention import fit_projections
from minrank.pretrained.files import TensorsByName, identify, write_tensors
from minrank.pretrained.job import StageBar
from minrank.pretrained.model import LoadedModel
from minrank.shrink.directions import (
    Activations,
    Directions,
    Statistics,
    add_batch,
    falling_gains,
    latent_directions,
    plain_directions,
    statistics_of,
    store_activations,
    value_directions,
)
from minrank.shrink.files import ShrinkSettings
from minrank.shrink.layers import fold_heads, fold_latent
from minrank.shrink.refining import KeyTruncation, refine_latent
from minrank.shrink.texts import WindowSet
from minrank.store.files import DamagedFile, read_tensors
from minrank.theory.spectra import allot

SECONDS_BETWEEN_SAVES = 30.0
STORED_TOKENS = 4096
"""Queries, keys and values are kept for this many tokens, or for one window if that is longer."""


class Stages:
    """A folder of safetensors files, each named for all that decided its contents.

    Another budget, or a restart, reuses them.
    """

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self.folder, self.note = folder, note
        self._saved = time.monotonic()

    def read(self, name: str) -> TensorsByName | None:
        path = self._path(name)
        if not path.exists():
            return None
        with suppress(DamagedFile):
            tensors, metadata = read_tensors(path, "pt")
            if metadata.get("sha256") == digest_of(tensors):
                return {key: tensor.clone() for key, tensor in tensors.items()}
        self.note(f"{path} is damaged, and is computed again.")
        return None

    def write(self, name: str, tensors: TensorsByName) -> None:
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        write_tensors(self._path(name), tensors, sha256=digest_of(tensors))
        self._saved = time.monotonic()

    def due(self) -> bool:
        """Whether a long stage should save how far it has come."""
        return time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES

    def once(self, name: str, compute: Callable[[], TensorsByName]) -> TensorsByName:
        tensors = self.read(name)
        if tensors is None:
            tensors = compute()
            self.write(name, tensors)
        return tensors

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def digest_of(tensors: TensorsByName) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.flatten().view(uint8).numpy().data)
    return digest.hexdigest()


def pools(loaded: LoadedModel) -> list[list[int]]:
    """Return the layers that may trade directions: those whose caches hold the same tokens.

    A sliding window's cache stops growing. With each kind of layer at the stated fraction, the
    whole cache is at that fraction at every length.
    """
    kinds = getattr(loaded.model.config, "layer_types", None) or [""] * len(loaded.layers)
    found = defaultdict(list)
    for layer, kind in enumerate(kinds):
        found[kind].append(layer)
    return list(found.values())


def smallest_fraction(loaded: LoadedModel, settings: ShrinkSettings) -> float:
    """Return the fraction of the cache that is left with one number for each thing that is truncated."""
    each = 1 if settings.share == "layer" else loaded.key_heads
    whole = 2 * loaded.key_heads * loaded.head_size
    if settings.parts == "keys":
        return 0.5 + each / whole
    return (each if settings.share == "layer" else 2 * each) / whole


class CacheFit:
    def __init__(
        self,
        loaded: LoadedModel,
        split: WindowSet,
        settings: ShrinkSettings,
        stages: Stages,
        progress_bar: StageBar,
    ) -> None:
        self.loaded, self.split, self.settings = loaded, split, settings
        self.stages, self.progress_bar = stages, progress_bar
        self.indices, self.both = range(len(loaded.layers)), settings.parts == "both"
        self.joined = loaded.key_heads * loaded.head_size
        self._plain: dict[bool, list[tuple[Directions, Tensor]]] = {}
        self.found = found = self._statistics()
        self.keys = fit_projections(found.queries, found.keys, found.key_mean, loaded.key_heads)
        self.key_costs = stages.once("key_costs", self._measure_keys)["costs"]

    def layers(self, fraction: float, refined: bool = False) -> list[Any]:
        """Return attention layers that keep `fraction` of the cache, or just under it."""
        if self.settings.share == "layer":
            ranks = self._allot(torch.stack([own.gains for own in self._latents]), fraction)
            if refined:
                narrowed = self._refined_latents(ranks.tolist())
            else:
                narrowed = (
                    own.narrow(rank)
                    for own, rank in zip(self._latents, ranks.tolist(), strict=True)
                )
            means = self.found.joint_mean
            return [fold_latent(self.loaded, i, *own, means[i]) for i, own in enumerate(narrowed)]
        gains = [falling_gains(self.key_costs.flatten(0, 1)).unflatten(0, (len(self.indices), -1))]
        if self.both:
            gains.append(torch.stack([torch.stack([v.gains for v in own]) for own in self._values]))
        ranks = self._allot(torch.stack(gains, 1), fraction)
        key_ranks = ranks[:, 0]
        value_ranks = ranks[:, 1] if self.both else self.keys.uniform(self.loaded.head_size)
        maps = self._refined_keys(key_ranks) if refined else (self.keys.queries, self.keys.keys)
        return [
            fold_heads(
                self.loaded,
                i,
                key_maps=(maps[0][i], maps[1][i]),
                key_mean=self.keys.centre[i],
                key_ranks=key_ranks[i].tolist(),
                values=self._values[i],
                output_mean=self.found.output_mean[i],
                value_ranks=value_ranks[i].tolist(),
            )
            for i in self.indices
        ]

    def plain_layers(self, rank: int, with_values: bool) -> list[Any]:
        """Return layers truncated by the SVD of their key matrix, or of that and their value matrix."""
        if with_values not in self._plain:
            self._plain = {with_values: [self._plain_svd(i, with_values) for i in self.indices]}
        found = enumerate(self._plain[with_values])
        return [
            fold_latent(self.loaded, i, *directions.narrow(rank), bias)
            for i, (directions, bias) in found
        ]

    def _plain_svd(self, layer: int, with_values: bool) -> tuple[Directions, Tensor]:
        module, family = self.loaded.layers[layer], self.loaded.family
        maps = [family.score_weights(module)[1]]
        if with_values:
            maps.append(family.weights(module)[2])
        weight, bias = (torch.cat(parts).flatten(0, 1) for parts in zip(*maps, strict=True))
        return plain_directions(weight, self.loaded.head_size), bias.cpu()

    def _allot(
        self, gains: Float[Tensor, "layers *items d"], fraction: float
    ) -> Int[Tensor, "..."]:
        ranks = torch.zeros(gains.shape[:-1], dtype=torch.long)
        for pool in pools(self.loaded):
            total = math.floor(fraction * 2 * self.joined * len(pool) + 1e-9)
            if not self.both:
                total -= self.joined * len(pool)
            ranks[pool] = allot(gains[pool], total)
        return ranks

    def _statistics(self) -> Statistics:
        sums = self.stages.read("statistics") or {}
        done = int(sums.get("windows", 0))
        if done == len(self.split):
            self.progress_bar.say("The fit in this out is used again.")
            return statistics_of(sums, self.split.context)
        self.progress_bar.stage("resuming the fit" if done else "fitting", len(self.split) - done)
        for batch in self.split.batches(done):
            add_batch(self.loaded, batch, sums, self.settings.seed)
            self.loaded.require_finite(*(sums[name] for name in sums if name.endswith(".sum")))
            if self.stages.due() or sums["windows"] == len(self.split):
                self.stages.write("statistics", sums)
            self.progress_bar.advance(len(batch.inputs))
        return statistics_of(sums, self.split.context)

    @cached_property
    def _activations(self) -> list[list[Activations]]:
        split = self.split.at_most(max(1, STORED_TOKENS // self.split.context))
        self.progress_bar.stage("storing activations", len(split))
        return store_activations(self.loaded, split, self.progress_bar.advance)

    def forget_activations(self) -> None:
        vars(self).pop("_activations", None)

    def _key_truncation(self, layer: int, windows: list[list[Activations]]) -> KeyTruncation:
        gradients, device = self.found.gradients[layer], self.loaded.model.device
        return KeyTruncation(self.keys, layer, gradients, windows[layer], device)

    def _measure_keys(self) -> TensorsByName:
        windows = self._activations
        costs = self._each_layer(
            "measuring keys", lambda i: self._key_truncation(i, windows).costs_by_rank()
        )
        return {"costs": torch.stack(costs)}

    def _refined_keys(self, ranks: Int[Tensor, "layers units"]) -> tuple[Tensor, Tensor]:
        def refine(layer: int) -> tuple[Tensor, Tensor]:
            return self._key_truncation(layer, self._activations).refine(ranks[layer])

        queries, keys = zip(*self._refined("keys", ranks.tolist(), refine), strict=True)
        return torch.stack(queries), torch.stack(keys)

    def _refined_latents(self, ranks: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        def refine(layer: int) -> tuple[Tensor, Tensor]:
            return refine_latent(
                self._latents[layer],
                ranks[layer],
                self.found.joint_mean[layer],
                self.found.gradients[layer],
                self._activations[layer],
                self.loaded.model.device,
            )

        return self._refined("latents", [[self.settings.parts, rank] for rank in ranks], refine)

    def _refined(
        self, what: str, sizes: list[Any], refine: Callable[[int], tuple[Tensor, Tensor]]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's two maps. They are stored under its sizes, for any budget that has those."""
        started = False
        for layer in self.indices:
            name = f"refined_{what}_{identify(layer, sizes[layer])}"
            maps = self.stages.read(name)
            if maps is None:
                if not started:
                    _, started = self._activations, True
                    self.progress_bar.stage(f"refining {what}", len(self.indices) - layer, "layer")
                maps = dict(zip(("first", "second"), refine(layer), strict=True))
                self.stages.write(name, maps)
                self.progress_bar.advance(1)
            yield maps["first"], maps["second"]

    @cached_property
    def _values(self) -> list[list[Directions]]:
        return [value_directions(self.found, layer) for layer in self.indices]

    @cached_property
    def _latents(self) -> list[Directions]:
        def compute(layer: int) -> TensorsByName:
            costs, spectrum = self.key_costs[layer], self.keys.singular_values[layer]
            return vars(latent_directions(self.found, layer, costs, spectrum, self.both))

        def stored(layer: int) -> Directions:
            name = f"latent_{self.settings.parts}_{layer}"
            return Directions(**self.stages.once(name, partial(compute, layer)))

        return self._each_layer("finding latents", stored)

    def _each_layer(self, stage: str, compute: Callable[[int], Any]) -> list[Any]:
        self.progress_bar.stage(stage, len(self.indices), "layer")
        results = []
        for layer in self.indices:
            results.append(compute(layer))
            self.progress_bar.advance(1)
        return results
