"""Saves a shrunk model as a folder, and opens one without running any code from it."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from minrank.errors import MinrankError, WriteError, counted, first_line
from minrank.pretrained.loading import find_device, read_config
from minrank.pretrained.transformers_import import quietly, transformers
from minrank.store.files import FORMAT, check_format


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
