"""One model's fit to one text. It gives the shrunk layers for any share of the cache."""

import hashlib
import json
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
from safetensors.torch import save
from torch import Tensor, uint8

from minrank.errors import MinrankError
from minrank.pretrained.attention import fit_projections
from minrank.pretrained.job import ProgressBar
from minrank.pretrained.model import AuditedModel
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
from minrank.shrink.refining import KeyCut, refine_latent
from minrank.shrink.texts import Part
from minrank.store.files import FORMAT, DamagedFile, read_tensors, write_atomic
from minrank.theory.spectra import allot

Tensors = dict[str, Tensor]

SECONDS_BETWEEN_SAVES = 30.0


def identify(*deciding: object) -> str:
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


class Stages:
    """A folder of safetensors files, each named for all that decided its contents."""

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self.folder, self.note = folder, note
        self._saved = time.monotonic()

    def read(self, name: str) -> Tensors | None:
        path = self._path(name)
        if not path.exists():
            return None
        with suppress(DamagedFile):
            tensors, about = read_tensors(path, "pt")
            if about.get("sha256") == _digest(tensors):
                return {key: tensor.clone() for key, tensor in tensors.items()}
        self.note(f"{path} is damaged, and is computed again.")
        return None

    def write(self, name: str, tensors: Tensors) -> None:
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        about = {"format": str(FORMAT), "sha256": _digest(tensors)}
        write_atomic(self._path(name), save(tensors, about))
        self._saved = time.monotonic()

    def due(self) -> bool:
        """Whether a long stage should save how far it has come."""
        return time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES

    def once(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self.read(name)
        if tensors is None:
            tensors = compute()
            self.write(name, tensors)
        return tensors

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.flatten().view(uint8).numpy().data)
    return digest.hexdigest()


STORED_TOKENS = 4096
"""Queries, keys and values are kept for this many tokens, or for one window if that is longer."""


def pools(audited: AuditedModel) -> list[list[int]]:
    """Return the layers that may trade directions: those whose caches hold the same tokens.

    A sliding window's cache stops growing. With each kind of layer at the stated share, the whole
    cache is at that share at every length.
    """
    kinds = getattr(audited.model.config, "layer_types", None) or [""] * len(audited.layers)
    found = defaultdict(list)
    for layer, kind in enumerate(kinds):
        found[kind].append(layer)
    return list(found.values())


def smallest_share(audited: AuditedModel, settings: ShrinkSettings) -> float:
    """Return the share of the cache that is left with one number for each thing that is cut."""
    each = 1 if settings.share == "layer" else audited.key_heads
    whole = 2 * audited.key_heads * audited.head_size
    if settings.parts == "keys":
        return 0.5 + each / whole
    return (each if settings.share == "layer" else 2 * each) / whole


class Fit:
    def __init__(
        self,
        audited: AuditedModel,
        part: Part,
        settings: ShrinkSettings,
        stages: Stages,
        progress_bar: ProgressBar,
    ) -> None:
        self.audited, self.part, self.settings = audited, part, settings
        self.stages, self.progress_bar = stages, progress_bar
        self.indices, self.both = range(len(audited.layers)), settings.parts == "both"
        self.joined = audited.key_heads * audited.head_size
        self._plain: dict[bool, list[tuple[Directions, Tensor]]] = {}
        self.found = found = self._statistics()
        self.keys = fit_projections(found.queries, found.keys, found.key_mean, audited.key_heads)
        self.key_costs = stages.once("key_costs", self._measure_keys)["costs"]

    def layers(self, share: float, refined: bool = False) -> list[Any]:
        """Return attention layers that keep `share` of the cache, or just under it."""
        if self.settings.share == "layer":
            ranks = self._allot(torch.stack([own.gains for own in self._latents]), share)
            if refined:
                cuts = self._refined_latents(ranks.tolist())
            else:
                cuts = (
                    own.narrow(rank)
                    for own, rank in zip(self._latents, ranks.tolist(), strict=True)
                )
            means = self.found.joint_mean
            return [fold_latent(self.audited, i, *cut, means[i]) for i, cut in enumerate(cuts)]
        gains = [falling_gains(self.key_costs.flatten(0, 1)).unflatten(0, (len(self.indices), -1))]
        if self.both:
            gains.append(torch.stack([torch.stack([v.gains for v in own]) for own in self._values]))
        ranks = self._allot(torch.stack(gains, 1), share)
        key_ranks = ranks[:, 0]
        value_ranks = ranks[:, 1] if self.both else self.keys.uniform(self.audited.head_size)
        maps = self._refined_keys(key_ranks) if refined else (self.keys.queries, self.keys.keys)
        return [
            fold_heads(
                self.audited,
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
        """Return layers cut by the SVD of their key matrix, or of that and their value matrix."""
        if with_values not in self._plain:
            self._plain = {with_values: [self._plain_svd(i, with_values) for i in self.indices]}
        found = enumerate(self._plain[with_values])
        return [
            fold_latent(self.audited, i, *directions.narrow(rank), bias)
            for i, (directions, bias) in found
        ]

    def _plain_svd(self, layer: int, with_values: bool) -> tuple[Directions, Tensor]:
        module, family = self.audited.layers[layer], self.audited.family
        maps = [family.score_weights(module)[1]]
        if with_values:
            maps.append(family.weights(module)[2])
        weight, bias = (torch.cat(parts).flatten(0, 1) for parts in zip(*maps, strict=True))
        return plain_directions(weight, self.audited.head_size), bias.cpu()

    def _allot(self, gains: Float[Tensor, "layers *items d"], share: float) -> Int[Tensor, "..."]:
        ranks = torch.zeros(gains.shape[:-1], dtype=torch.long)
        for pool in pools(self.audited):
            total = math.floor(share * 2 * self.joined * len(pool) + 1e-9)
            if not self.both:
                total -= self.joined * len(pool)
            ranks[pool] = allot(gains[pool], total)
        return ranks

    def _statistics(self) -> Statistics:
        sums = self.stages.read("statistics") or {}
        done = int(sums.get("windows", 0))
        if done == len(self.part):
            self.progress_bar.say("The fit in this out is used again.")
            return statistics_of(sums, self.part.context)
        self.progress_bar.stage("resuming the fit" if done else "fitting", len(self.part) - done)
        for batch in self.part.batches(done):
            add_batch(self.audited, batch, sums, self.settings.seed)
            if not all(sums[name].isfinite().all() for name in sums if name.endswith(".sum")):
                raise MinrankError(
                    f"{self.audited.name} gives numbers that are not finite. Use dtype=float32, "
                    "and check its weights."
                )
            if self.stages.due() or sums["windows"] == len(self.part):
                self.stages.write("statistics", sums)
            self.progress_bar.advance(len(batch.inputs))
        return statistics_of(sums, self.part.context)

    @cached_property
    def _activations(self) -> list[list[Activations]]:
        part = self.part.at_most(max(1, STORED_TOKENS // self.part.context))
        self.progress_bar.stage("storing activations", len(part))
        return store_activations(self.audited, part, self.progress_bar.advance)

    def forget_activations(self) -> None:
        vars(self).pop("_activations", None)

    def _key_cut(self, layer: int, windows: list[list[Activations]]) -> KeyCut:
        gradients, device = self.found.gradients[layer], self.audited.model.device
        return KeyCut(self.keys, layer, gradients, windows[layer], device)

    def _measure_keys(self) -> Tensors:
        windows = self._activations
        costs = self._each_layer(
            "measuring keys", lambda i: self._key_cut(i, windows).costs_by_rank()
        )
        return {"costs": torch.stack(costs)}

    def _refined_keys(self, ranks: Int[Tensor, "layers units"]) -> tuple[Tensor, Tensor]:
        def refine(layer: int) -> tuple[Tensor, Tensor]:
            cut = self._key_cut(layer, self._activations)
            return cut.refine(ranks[layer])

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
                self.audited.model.device,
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
        def compute(layer: int) -> Tensors:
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
