"""Builds a layer's shrunk attention, with its cuts folded into the weights wherever they can be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError, WriteError, counted, first_line
from minrank.pretrained.loading import find_device, quietly, read_config, transformers
from minrank.pretrained.model import AuditedModel
from minrank.shrink.directions import Directions
from minrank.store.files import FORMAT, check_format

Linear = tuple[Tensor, Tensor]
"""A weight and a bias."""


def fold_heads(
    audited: AuditedModel,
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
    query, key, value, (output, output_bias) = _weights(audited, index)
    groups = audited.heads // audited.key_heads
    query_cuts, key_cuts = (
        [own[:, :rank].T.double() for own, rank in zip(maps, key_ranks, strict=True)]
        for maps in key_maps
    )
    shift = -torch.cat([cut @ mean.double() for cut, mean in zip(key_cuts, key_mean, strict=True)])
    state: dict[str, Linear | Tensor]
    if audited.family.rotary:
        state = {"query": query, "key": key, "key_shift": shift}
        state |= {"query_cut": torch.cat(query_cuts), "key_cut": torch.cat(key_cuts)}
    else:
        weight, bias = _cut_heads(key_cuts, key)
        by_query_head = [cut for cut in query_cuts for _ in range(groups)]
        state = {"query": _cut_heads(by_query_head, query), "key": (weight, bias + shift)}

    narrowed = [own.narrow(rank) for own, rank in zip(values, value_ranks, strict=True)]
    state["value"] = _cut_heads([down for down, _ in narrowed], value)
    columns = []
    for head, weight in enumerate(output.split(audited.head_size, 1)):
        (down, up), mean = narrowed[head // groups], output_mean[head].double()
        columns.append(weight @ up)
        # What the dropped directions give on average is kept, in the bias.
        output_bias = output_bias + weight @ (mean - up @ (down @ mean))
    state["output"] = torch.cat(columns, 1), output_bias
    return _build(audited, index, {"keys": key_ranks, "values": value_ranks}, state)


def fold_latent(audited: AuditedModel, index: int, down: Tensor, up: Tensor, mean: Tensor) -> Any:
    """`down` and `up` act on the keys, or on the keys and then the values, around `mean`."""
    query, key, value, output = _weights(audited, index)
    mean, joined = mean[: len(up)].double(), len(key[0])
    both = len(up) > joined
    state: dict[str, Linear | Tensor] = {"query": query, "output": output}
    state["key_up"] = up[:joined], mean[:joined]
    state["value"] = (up[joined:], mean[joined:]) if both else value

    def folded(part: slice, linear: Linear) -> Linear:
        return down[:, part] @ linear[0], down[:, part] @ (linear[1] - mean[part])

    if audited.family.gain:
        state["key"] = key
        state["key_down"] = down[:, :joined], -down[:, :joined] @ mean[:joined]
        if both:
            state["down"] = folded(slice(joined, None), value)
    else:
        stacked = torch.cat([key[0], value[0]]), torch.cat([key[1], value[1]])
        state["down"] = folded(slice(None), stacked if both else key)
    return _build(audited, index, {"latent": len(down), "parts": "both" if both else "keys"}, state)


@contextmanager
def swapped(audited: AuditedModel, layers: Sequence[Any]) -> Iterator[None]:
    """Put shrunk layers into the original model for a while. No other weight is copied."""
    names = {module: name for name, module in audited.model.named_modules()}
    try:
        for original, layer in zip(audited.layers, layers, strict=True):
            audited.model.set_submodule(names[original], layer)
        yield
    finally:
        for original in audited.layers:
            audited.model.set_submodule(names[original], original)


def _weights(audited: AuditedModel, index: int) -> list[Linear]:
    """Return the maps to queries, keys and values, and from the heads' outputs."""
    module, family = audited.layers[index], audited.family
    maps = [(weight.flatten(0, 1), bias.flatten()) for weight, bias in family.weights(module)]
    maps.append(family.output_weights(module))
    return [(weight.cpu().double(), bias.cpu().double()) for weight, bias in maps]


def _cut_heads(cuts: Sequence[Tensor], linear: Linear) -> Linear:
    """Follow each head of a linear map by its own cut."""
    weight, bias = (
        torch.cat([cut @ own for cut, own in zip(cuts, x.chunk(len(cuts)), strict=True)])
        for x in linear
    )
    return weight, bias


def _build(
    audited: AuditedModel, index: int, sizes: dict[str, Any], state: dict[str, Linear | Tensor]
) -> Any:
    from minrank.shrink.modeling_shrunk import build_layer

    original, model = audited.layers[index], audited.model
    with torch.device("meta"):
        layer = build_layer(model, original, sizes)
    tensors: dict[str, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, tuple):
            tensors[f"{name}.weight"], tensors[f"{name}.bias"] = value
        else:
            tensors[name] = value
    if audited.family.gain:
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
    try:
        with quietly():
            # A config may name a kernel on the hub as its attention, and that would be remote code.
            model, loaded = kind.from_pretrained(
                path,
                config=kind.config_class.from_dict(stored),
                attn_implementation="sdpa",
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                output_loading_info=True,
            )
    except Exception as error:  # A config and each file format fail in their own ways.
        raise MinrankError(
            f"Cannot load {path} ({first_line(error)[:200]}). Copy it again, or run the shrink again."
        ) from error
    if wrong := sorted({*loaded["missing_keys"], *loaded["unexpected_keys"]}):
        raise MinrankError(
            f"{path} and its config disagree on {counted(len(wrong), 'weight')}, such as "
            f"{wrong[0]}. Copy it again, or run the shrink again."
        )
    return model.to(place).eval()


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
    try:
        # transformers refuses to save generation settings that it loads with only a warning.
        shrunk.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
    except Exception as error:  # safetensors and tokenizers each have their own error.
        raise WriteError(
            f"Cannot write {folder} ({first_line(error)[:200]}). The fit is kept: free space or fix "
            "the permissions, then run the command again with the same out."
        ) from error


def _classes() -> dict[str, Any]:
    from minrank.shrink.modeling_shrunk import MODELS

    return MODELS
