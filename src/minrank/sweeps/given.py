"""The data, loss and metric of a Python call, as the keys of a task."""

import hashlib
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from lightning import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from minrank.config.build import forget_tasks, is_users_module
from minrank.config.catalog import Settings
from minrank.constructors import name_of
from minrank.data.arrays import Arrays, pack
from minrank.data.loaders import is_streamed
from minrank.errors import MinrankError
from minrank.models.mixers.base import Mixer
from minrank.store.files import write_atomic
from minrank.store.out import OutFolder, PathName

AnyModel = str | type[Mixer] | Callable[..., nn.Module]
Source = Dataset[Any] | DataLoader[Any]
Data = PathName | Arrays | Source | Mapping[str, Source] | LightningDataModule | Callable[[], Any]
Measure = Callable[[Tensor, Tensor], Any]

_OUTLINE = ("target", "tolerance", "higher_is_better")


def task_keys(fixed: Settings, data: Any, judging: Settings, kind: str) -> Settings:
    """Arrays go into `out`, a folder of this `kind`, where a resumed sweep or a cluster can read them.

    `judging` holds `loss`, `metric`, `higher_is_better`, `target` and `tolerance`.
    """
    forget_tasks()  # An earlier call may have given other data under the same name.
    keys = {key: value for key, value in judging.items() if value is not None}
    for role in keys.keys() - _OUTLINE:
        if not isinstance(keys[role], str):
            keys[role] = name_of(keys[role], role)
    task = fixed["task"] or ("teacher" if data is None else "file")
    found: Settings = {}
    if is_streamed(data):
        if fixed["task"] not in (None, "loaders"):
            raise MinrankError("Datasets and loaders are a task of their own. Remove task=.")
        task, keys["data"] = "loaders", name_of(data, "data")
    elif isinstance(data, str | PathLike):
        keys["path"] = data
    elif data is not None:
        is_own = is_users_module(fixed["model"]) or "loss" in keys
        is_pair = isinstance(data, tuple | list) and len(data) == 2
        is_pair = is_pair and all(isinstance(own, Tensor | np.ndarray) for own in data)
        if is_own and is_pair and not any(k.startswith("task") and v for k, v in fixed.items()):
            task, (name, contents) = "loaders", _packed_as_they_are(*data)
        else:
            name, contents = pack(data)
        found["out"] = OutFolder.create(fixed["out"] and Path(fixed["out"]), "data", kind).path
        keys["path"] = found["out"] / name
        write_atomic(keys["path"], contents)
    if task != "loaders" and "loss" in keys:
        raise MinrankError(
            "loss= is for data that are Datasets, DataLoaders or a pair of arrays. Give those, or "
            "judge by metric=."
        )
    if task != "loaders" and "target" in keys:
        has_metric = "metric" in keys or fixed.get("task.metric")
        keys["target_metric" if has_metric else "target_loss"] = keys.pop("target")
    return found | {"task": task} | {f"task.{key}": value for key, value in keys.items()}


def _packed_as_they_are(x: Any, y: Any) -> tuple[str, bytes]:
    """Only NumPy's float64 becomes float32, as torch's layers have it."""
    if len(x) != len(y):
        raise MinrankError(f"X has {len(x)} rows and Y has {len(y)}. Give a target for each input.")
    arrays = {}
    for name, array in {"X": x, "Y": y}.items():
        if isinstance(array, np.ndarray):
            if array.dtype.kind not in "biuf":
                raise MinrankError(f"{name} holds {array.dtype}, and your model needs numbers.")
            array = torch.from_numpy(array.astype("f4" if array.dtype == "f8" else array.dtype))
        arrays[name] = array.detach().cpu().clone(memory_format=torch.contiguous_format)
    contents = safetensors.torch.save(arrays)
    return f"data-{hashlib.sha256(contents).hexdigest()[:12]}.safetensors", contents
