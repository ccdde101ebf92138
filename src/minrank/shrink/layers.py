"""Builds shrunk attention layers, saves a model that has them, and opens one again.

Projections are folded into the weights wherever they can be.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from jaxtyping import Float
from pydantic import TypeAdapter
from torch import Tensor

from minrank.errors import MinrankError, WriteError, counted
from minrank.limits import Count
from minrank.pretrained.loading import (
    device_map,
    failure,
    find_device,
    library_errors,
    quietly,
    read_config,
    transformers,
)
from minrank.pretrained.model import LoadedModel
from minrank.shrink.directions import Directions
from minrank.shrink.files import CacheParts
from minrank.store.files import FORMAT, check_format

WeightAndBias = tuple[Tensor, Tensor]

_LAYER_SIZES: TypeAdapter[list[Any]] = TypeAdapter(
    list[
        dict[Literal["keys", "values"], list[Count]]
        | dict[Literal["latent", "parts"], Count | CacheParts]
    ]
)


def fold_heads(
    loaded: LoadedModel,
    index: int,
    *,
    key_maps: tuple[Float[Tensor, "units d d"], Float[Tensor, "units d d"]],
    key_mean: Float[Tensor, "units d"],
    key_ranks: list[int],
    values: Sequence[Directions],
    output_mean: Float[Tensor, "heads d"],
    value_ranks: list[int],
) -> Any:
    """`key_maps` are the queries' and the keys'. Their first columns are kept."""
    query, key, value, (output, output_bias) = _weights(loaded, index)
    groups = loaded.heads // loaded.key_heads
    query_projections, key_projections = (
        [own[:, :rank].T.double() for own, rank in zip(maps, key_ranks, strict=True)]
        for maps in key_maps
    )
    shift = -torch.cat(
        [
            projection @ mean.double()
            for projection, mean in zip(key_projections, key_mean, strict=True)
        ]
    )
    state: dict[str, WeightAndBias | Tensor]
    if loaded.family.rotary:
        state = {"query": query, "key": key, "key_shift": shift}
        state |= {"query_cut": torch.cat(query_projections), "key_cut": torch.cat(key_projections)}
    else:
        weight, bias = _project_heads(key_projections, key)
        by_query_head = [projection for projection in query_projections for _ in range(groups)]
        state = {"query": _project_heads(by_query_head, query), "key": (weight, bias + shift)}

    narrowed = [own.narrow(rank) for own, rank in zip(values, value_ranks, strict=True)]
    state["value"] = _project_heads([down for down, _ in narrowed], value)
    columns = []
    for head, weight in enumerate(output.split(loaded.head_size, 1)):
        (down, up), mean = narrowed[head // groups], output_mean[head].double()
        columns.append(weight @ up)
        # What the dropped directions give on average is kept, in the bias.
        output_bias = output_bias + weight @ (mean - up @ (down @ mean))
    state["output"] = torch.cat(columns, 1), output_bias
    return _build(loaded, index, {"keys": key_ranks, "values": value_ranks}, state)


def fold_latent(loaded: LoadedModel, index: int, down: Tensor, up: Tensor, mean: Tensor) -> Any:
    """`down` and `up` act on the keys, or on the keys and then the values, around `mean`."""
    query, key, value, output = _weights(loaded, index)
    mean, joined = mean[: len(up)].double(), len(key[0])
    both = len(up) > joined
    state: dict[str, WeightAndBias | Tensor] = {"query": query, "output": output}
    state["key_up"] = up[:joined], mean[:joined]
    state["value"] = (up[joined:], mean[joined:]) if both else value

    def folded(part: slice, linear: WeightAndBias) -> WeightAndBias:
        return down[:, part] @ linear[0], down[:, part] @ (linear[1] - mean[part])

    if loaded.family.gain:
        state["key"] = key
        state["key_down"] = down[:, :joined], -down[:, :joined] @ mean[:joined]
        if both:
            state["down"] = folded(slice(joined, None), value)
    else:
        stacked = torch.cat([key[0], value[0]]), torch.cat([key[1], value[1]])
        state["down"] = folded(slice(None), stacked if both else key)
    return _build(loaded, index, {"latent": len(down), "parts": "both" if both else "keys"}, state)


@contextmanager
def swapped(loaded: LoadedModel, layers: Sequence[Any]) -> Iterator[Any]:
    """Put shrunk layers into the original model for a while. No other weight is copied."""
    names = {module: name for name, module in loaded.model.named_modules()}
    try:
        for original, layer in zip(loaded.layers, layers, strict=True):
            loaded.model.set_submodule(names[original], layer)
        yield loaded.model
    finally:
        for original in loaded.layers:
            loaded.model.set_submodule(names[original], original)


def _weights(loaded: LoadedModel, index: int) -> list[WeightAndBias]:
    """Return the maps to queries, keys and values, and from the heads' outputs."""
    module, family = loaded.layers[index], loaded.family
    maps = [(weight.flatten(0, 1), bias.flatten()) for weight, bias in family.weights(module)]
    maps.append(family.output_weights(module))
    return [(weight.cpu().double(), bias.cpu().double()) for weight, bias in maps]


def _project_heads(projections: Sequence[Tensor], linear: WeightAndBias) -> WeightAndBias:
    """Follow each head of a linear map by its own projection."""
    weight, bias = (
        torch.cat(
            [
                projection @ own
                for projection, own in zip(projections, x.chunk(len(projections)), strict=True)
            ]
        )
        for x in linear
    )
    return weight, bias


def _build(
    loaded: LoadedModel, index: int, sizes: dict[str, Any], state: dict[str, WeightAndBias | Tensor]
) -> Any:
    from minrank.shrink.modeling_shrunk import build_layer

    original, model = loaded.layers[index], loaded.model
    with torch.device("meta"):
        layer = build_layer(model, original, sizes)
    tensors: dict[str, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, tuple):
            tensors[f"{name}.weight"], tensors[f"{name}.bias"] = value
        else:
            tensors[name] = value
    if loaded.family.gain:
        # Distillation trains the norms too, and must leave the original's alone.
        layer.q_norm, layer.k_norm = deepcopy(original.q_norm), deepcopy(original.k_norm)
        tensors |= {f"{n}.weight": getattr(layer, n).weight for n in ("q_norm", "k_norm")}
    tensors = {
        name: tensor.to(model.device, model.dtype, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    layer.load_state_dict(tensors, assign=True)
    return layer.requires_grad_(False).eval()


def load_pretrained(
    folder: str | PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "auto",
) -> Any:
    """Return a shrunk model as a transformers model, ready to generate or to fine-tune.

    The classes are minrank's own. The modelling file in the folder is never read.

    Args:
        folder: the `model` folder that `minrank shrink` wrote, its `out`, or a copy saved again.
        device: a torch device, or `auto`.
        dtype: a torch dtype or its name. `auto` is the one that the model was saved in.
    """
    library, place = transformers(), find_device(str(device))
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise MinrankError(f"{folder} is not a folder. Give the one that `minrank shrink` wrote.")
    if (path / "minrank.json").is_file():
        path /= "model"
    stored = read_config(str(path), path)
    kind = _classes().get(str(stored.get("model_type")))
    if kind is None or stored.get("quantization_config"):
        raise MinrankError(
            f"{path} is not a model as `minrank shrink` saves it. Open other models with "
            "transformers.AutoModelForCausalLM."
        )
    check_format(path / "config.json", {"format": stored.get("shrunk_format")})
    # With the types known, AutoTokenizer and pipelines do not offer to run the folder's code.
    library.AutoConfig.register(stored["model_type"], kind.config_class, exist_ok=True)
    library.AutoModelForCausalLM.register(kind.config_class, kind, exist_ok=True)
    stored.pop("auto_map", None)
    fix = "Copy it again, or run the shrink again."
    with quietly(), library_errors(failure(f"Cannot load {path}", fix)):
        config = kind.config_class.from_dict(stored)
        # minrank's own classes read these, so a mistake in them would look like a bug.
        sizes = _LAYER_SIZES.validate_python(stored.get("shrunk_layers"))
        if len(sizes) != config.num_hidden_layers:
            raise MinrankError(f"Cannot load {path} (its shrunk_layers do not fit it). {fix}")
        # A config may name a kernel on the hub as its attention, and that would be remote code.
        model, info = kind.from_pretrained(
            path,
            config=config,
            attn_implementation="sdpa",
            dtype=dtype,
            device_map=device_map(place),
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    if wrong := sorted({*info["missing_keys"], *info["unexpected_keys"]}):
        raise MinrankError(
            f"{path} and its config disagree on {counted(len(wrong), 'weight')}, such as "
            f"{wrong[0]}. {fix}"
        )
    return model.eval()


def save_shrunk(model: Any, layers: list[Any], tokenizer: Any, folder: Path) -> None:
    """Save a stock model whose attention modules are, for now, the shrunk `layers`."""
    kind = _classes()[f"shrunk_{model.config.model_type}"]
    settings = model.config.to_dict()
    for key in ("model_type", "architectures", "auto_map", "_name_or_path"):
        settings.pop(key, None)
    settings |= {"shrunk_layers": [layer.sizes for layer in layers], "shrunk_format": FORMAT}
    with torch.device("meta"):
        shrunk = kind(kind.config_class.from_dict(settings))
    shrunk.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    shrunk.requires_grad_(False)
    # These say where the original's files lay, and the saved model is for sharing.
    for key in [key for key in tokenizer.init_kwargs if key.endswith(("_file", "name_or_path"))]:
        del tokenizer.init_kwargs[key]
    fix = "The fit is kept: free space or fix the permissions, then rerun with the same out."
    with library_errors(failure(f"Cannot write {folder}", fix, WriteError)):
        # transformers refuses to save generation settings that it loads with only a warning.
        shrunk.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)


def _classes() -> dict[str, Any]:
    from minrank.shrink.modeling_shrunk import MODELS

    return MODELS
