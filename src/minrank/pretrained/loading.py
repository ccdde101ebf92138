"""Loads a checkpoint without running any code of its own, and imports transformers for that."""

import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from minrank.errors import OUR_BUG, MinrankError, counted, first_line
from minrank.limits import available_memory, require_memory
from minrank.models.families import quietly, transformers
from minrank.pretrained.files import Dtype
from minrank.pretrained.model import LoadedModel, architecture_of

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_NESTED = ["*/*"]
_SAFELY = {"trust_remote_code": False, "local_files_only": True}
_NO_MEMORY = ("can't allocate memory", "MPS backend out of memory", "Invalid buffer size")
_ADAPTER = "adapter_config.json"
# What torch.compile and DistributedDataParallel put into the names of the weights that they wrap.
_WRAPPERS = {r"_orig_mod\.": "", r"^module\.": ""}
# These change what a call returns, or which lengths it takes, and never its logits.
_PLAIN_CALLS = {
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "chunk_size_feed_forward": 0,
}

Vet = Callable[[LoadedModel], None]
"""Sees the model without its weights, before those are fetched, and may refuse it."""


def load(
    checkpoint: str, device: str, dtype: Dtype, vet: Vet | None = None
) -> tuple[LoadedModel, Any]:
    """Return the model, ready to evaluate, and its tokenizer."""
    place = find_device(device)

    def inspect(folder: Path) -> None:
        empty = _without_weights(checkpoint, folder, dtype)
        if place.type == "mps" and empty.model.dtype == torch.float64:
            raise MinrankError(f"{checkpoint} is in float64, which MPS lacks. Use dtype=float32.")
        if vet:
            vet(empty)
        require_room(
            empty.weight_bytes, place, checkpoint, "Use dtype=bfloat16, or a smaller model."
        )

    with quietly():
        folder = _locate(checkpoint, inspect)
        inspect(folder)
        model = _model(checkpoint, folder, _auto_class(checkpoint, folder), dtype, place, "eager")
        model = _language_model(model).requires_grad_(False)
        notes = _read_generation_config(model, folder)
        loaded = replace(LoadedModel.of(model, checkpoint), notes=notes)
        return loaded, _tokenizer(checkpoint, folder)


def load_any(checkpoint: str, device: str, dtype: Dtype, with_tokenizer: bool) -> tuple[Any, Any]:
    """Return the model of the class that was saved, whatever its family, and its tokenizer or None."""
    place = find_device(device)
    with quietly():
        folder = _locate(checkpoint, partial(_saved_class, checkpoint))
        kind = _saved_class(checkpoint, folder)
        # As users load it: the speed to beat is that of the fused kernels.
        attention = "sdpa" if getattr(kind, "_supports_sdpa", False) else "eager"
        model = _model(checkpoint, folder, kind, dtype, place, attention)
        return model, _tokenizer(checkpoint, folder) if with_tokenizer else None


def _saved_class(checkpoint: str, folder: Path) -> Any:
    library, config = transformers(), read_config(checkpoint, folder)
    name = str(next(iter(config.get("architectures") or []), "model of no stated class"))
    kind = getattr(library, name, None) if name.isidentifier() else None
    if not (isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)):
        raise MinrankError(
            f"{checkpoint} is a {name}, which transformers does not have, and its own code is never "
            "run. Load it yourself, and give the module to minrank.shrink_model."
        )
    if config.get("quantization_config"):
        raise MinrankError(f"{checkpoint} has quantised weights. Give the unquantised checkpoint.")
    return kind


@contextmanager
def library_errors(explain: Callable[[Exception], MinrankError]) -> Iterator[None]:
    """Explain what a library raises over a user's files. Each format fails in its own way.

    What minrank's own code raises is a bug, and keeps its traceback. Nor is the file to blame for
    a lack of memory.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, MinrankError) or _is_out_of_memory(error):
            raise
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        # An OSError comes from the disk, whoever made the call.
        if frame.f_globals.get("__name__", "").startswith("minrank.") and not isinstance(
            error, OSError
        ):
            error.add_note(OUR_BUG)
            raise
        raise explain(error) from error


def failure(
    what: str, fix: str, kind: type[MinrankError] = MinrankError
) -> Callable[[Exception], MinrankError]:
    """Return an explanation for `library_errors` that quotes the library."""
    return lambda error: kind(f"{what} ({first_line(error)[:200]}). {fix}")


def require_room(needed: int, device: torch.device, what: str, fix: str) -> None:
    if device.type == "cuda":
        require_memory(needed, torch.cuda.mem_get_info(device)[0], f"{what}, on {device},", fix)
    elif device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        require_memory(needed, min(free, available_memory()), f"{what}, on {device},", fix)
    else:
        require_memory(needed, available_memory(), what, fix)


@contextmanager
def naming_memory(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise MinrankError(
            f"{checkpoint} ran out of memory. Lower context, or use dtype=bfloat16 or another device."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    # torch has no class for a failed allocation on the CPU, or on MPS.
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(text in str(error) for text in _NO_MEMORY)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32 and its like. Their rounding of products would pass for a wrong model."""
    backends: Any = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    # torch 2.9 added a switch for each backend. Once one is set, the older one cannot be read.
    newer = [(own, own.fp32_precision) for own in backends if hasattr(own, "fp32_precision")]
    older = "highest"
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in newer:
            backend.fp32_precision = precision


def _auto_class(checkpoint: str, folder: Path) -> Any:
    library = transformers()
    family = architecture_of(checkpoint, read_config(checkpoint, folder))
    return library.AutoModelForCausalLM if family.causal else library.AutoModelForMaskedLM


def _config(folder: Path) -> Any:
    config = transformers().AutoConfig.from_pretrained(folder, **_SAFELY)
    for own in (config, *(getattr(config, name) for name in config.sub_configs)):
        own.update(_PLAIN_CALLS)
    return config


def _without_weights(checkpoint: str, folder: Path, dtype: Dtype) -> LoadedModel:
    auto = _auto_class(checkpoint, folder)
    what = f"The config.json of {checkpoint} describes no model"
    with library_errors(failure(what, "Save or download it again.")):
        config = _config(folder)
        with torch.device("meta"):
            model = auto.from_config(config, attn_implementation="eager", trust_remote_code=False)
    model = _language_model(model)
    return LoadedModel.of(model if dtype == "auto" else model.to(getattr(torch, dtype)), checkpoint)


def _language_model(model: Any) -> Any:
    """Leave out the image encoder that the larger Gemma 3 models have."""
    if model.config.model_type != "gemma3":
        return model
    with torch.device("meta"):
        text = transformers().Gemma3ForCausalLM(model.config.text_config)
    text.model, text.lm_head = model.model.language_model, model.lm_head
    return text


def device_map(place: torch.device) -> torch.device | None:
    """With one, each weight goes from its file to the device, and the host never holds them all."""
    return None if place.type == "cpu" else place


def _model(
    checkpoint: str, folder: Path, auto: Any, dtype: Dtype, place: torch.device, attention: str
) -> Any:
    fix = (
        "It needs a whole model.safetensors, or a pytorch_model.bin of tensors alone, to fit its "
        "config."
    )
    with library_errors(failure(f"Cannot load the weights of {checkpoint}", fix)):
        # A config may name a kernel on the hub as its attention, and that would be remote code.
        model, info = auto.from_pretrained(
            folder,
            config=_config(folder),
            generation_config=transformers().GenerationConfig(),
            attn_implementation=attention,
            dtype=dtype,
            device_map=device_map(place),
            weights_only=True,
            use_kernels=False,  # By default, they are fetched from the hub.
            output_loading_info=True,
            key_mapping=_WRAPPERS,
            **_SAFELY,
        )
    if missing := sorted(info["missing_keys"]):
        stray = sorted(info["unexpected_keys"])
        if prefixes := {
            s.removesuffix(m) for m in missing[:8] for s in stray if s.endswith(f".{m}")
        }:
            raise MinrankError(
                f"The names of the weights in {checkpoint} begin with `{min(prefixes)}`, as a wrapper "
                "around the model leaves them. Save the inner model with save_pretrained."
            )
        if any("lora_" in name for name in stray):
            raise _unmerged(checkpoint)
        raise MinrankError(
            f"{checkpoint} lacks {counted(len(missing), 'weight')} of a {type(model).__name__}, such as "
            f"{missing[0]}, so its loss would mean nothing. Give a checkpoint that has its "
            "language-model head, or the head that its config names."
        )
    return model.eval()


def _read_generation_config(model: Any, folder: Path) -> tuple[str, ...]:
    """No loss depends on these settings, so invalid ones are left out, with a note."""
    kind, source = transformers().GenerationConfig, "generation_config.json"
    try:
        if (folder / source).is_file():
            model.generation_config = kind.from_pretrained(folder, local_files_only=True)
        else:
            stored = read_config(str(folder), folder) | _PLAIN_CALLS
            model.generation_config = kind.from_model_config(stored)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        model.generation_config = kind.from_model_config(model.config)
        cause = first_line(error).replace(f"{folder}{os.sep}", "")[:200]
        return (f"The checkpoint's generation settings are invalid, and are not saved ({cause}).",)
    return ()


def find_device(name: str) -> torch.device:
    if name in ("auto", "gpu"):
        found = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        )
        if found or name == "auto":
            return found or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # Each backend has its own way to be absent.
        raise MinrankError(
            f"device={name}, but torch finds no such device here. Use device=auto."
        ) from error
    return torch.device(name)


def _locate(checkpoint: str, inspect: Callable[[Path], None] | None = None) -> Path:
    path = Path(os.path.expanduser(checkpoint))  # noqa: PTH111  Path's raises on an unknown user.
    if checkpoint and path.is_dir():
        return path
    if path.is_file():
        raise MinrankError(f"checkpoint={checkpoint} is a file. Give the folder with config.json.")
    if not checkpoint or checkpoint.startswith((".", "~")) or path.is_absolute():
        raise MinrankError(f"checkpoint={checkpoint} is not a folder. Check the path.")
    return _cached(checkpoint) or _download(checkpoint, inspect)


def _unmerged(checkpoint: str) -> MinrankError:
    return MinrankError(
        f"{checkpoint} holds an adapter, such as LoRA, which would not be applied. Merge "
        "it into its base model with peft's merge_and_unload(), and save that in a new folder."
    )


def read_config(checkpoint: str, folder: Path) -> dict[str, Any]:
    if (folder / _ADAPTER).exists():
        raise _unmerged(checkpoint)
    if not (folder / "config.json").is_file():
        raise MinrankError(
            f"{checkpoint} has no config.json. Give a folder that save_pretrained wrote."
        )
    try:
        return dict(transformers().PreTrainedConfig.get_config_dict(folder, **_SAFELY)[0])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise MinrankError(
            f"The config.json of {checkpoint} is not a valid config. Save or download it again."
        ) from error


def _cached(name: str) -> Path | None:
    """Return an earlier download, if it is whole. That needs no network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    words = any(any(folder.glob(pattern)) for pattern in ("tokenizer.*", "vocab.*"))
    return folder if words and _has_weights(folder) else None


def _has_weights(folder: Path) -> bool:
    """Shards are named like model-00001-of-00004.safetensors."""
    for pattern in _WEIGHTS:
        if files := list(folder.glob(pattern)):
            total = files[0].stem.rpartition("-of-")[2]
            return not total.isdecimal() or len(files) >= int(total)
    return False


def _download(name: str, inspect: Callable[[Path], None] | None) -> Path:
    import huggingface_hub as hub

    with _asking_the_hub(name):
        try:
            folder = Path(hub.hf_hub_download(name, "config.json")).parent
        except hub.errors.RemoteEntryNotFoundError:
            if hub.file_exists(name, _ADAPTER):
                raise _unmerged(name) from None
            raise
    # An unsupported model is refused before gigabytes are fetched.
    if inspect:
        inspect(folder)
    for weights in _WEIGHTS:
        patterns = [*_SMALL_FILES, weights]
        with _asking_the_hub(name):
            fetched = hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=_NESTED)
        if _has_weights(Path(fetched)):
            break
    return Path(fetched)


@contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    def explain(error: Exception) -> MinrankError:
        # The hub's HTTP library changes between its releases, so the status is found by its name.
        answers = (getattr(e, "response", None) for e in (error, error.__cause__))
        status = next((a.status_code for a in answers if a is not None), None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            return MinrankError(
                f"checkpoint={name} is not a folder, and the Hugging Face hub has no such model "
                "for you. Check the name; a private or gated model needs `hf auth login`."
            )
        return MinrankError(
            f"{name} is not a folder and is not downloaded yet, and the Hugging Face hub cannot "
            f"be reached ({type(error.__cause__ or error).__name__}). Check the network and "
            "HF_HUB_OFFLINE, or give a local folder."
        )

    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with library_errors(explain):
            yield
    finally:
        log.setLevel(level)


def _tokenizer(checkpoint: str, folder: Path) -> Any:
    fix = "Save the model's tokenizer in the same folder with tokenizer.save_pretrained."

    def explain(error: Exception) -> MinrankError:
        if (folder / "tokenizer.model").is_file() and "tiktoken" in str(error):
            # transformers tries tiktoken last, and names only that.
            return MinrankError(
                f"Cannot read the tokenizer.model of {checkpoint} as SentencePiece. It needs "
                f"`pip install sentencepiece protobuf`, and a whole file. {fix}"
            )
        return failure(f"Cannot load the tokenizer of {checkpoint}", fix)(error)

    with library_errors(explain):
        tokenizer = transformers().AutoTokenizer.from_pretrained(folder, **_SAFELY)
    # With no files, transformers makes an empty tokenizer and does not say so.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise MinrankError(f"{checkpoint} has no tokenizer. {fix}")
    return tokenizer
