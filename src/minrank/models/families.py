"""The causal families of Hugging Face transformers: their configs, and the sizes that they take.

A family's *fields* are the entries of its config.json. Only classes of the library itself are built.
"""

import copy
import dataclasses
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minrank.data.batches import leaves
from minrank.errors import MinrankError, UnsupportedRank, did_you_mean, first_line

Fields = dict[str, Any]

# Before it, GPT-2 does not hand its scale to an attention that replaces its own.
_OLDEST = (5, 4)
_INSTALL = "Install it with: pip install 'minrank[audit]' (in a checkout: pip install '.[audit]')"
# These name code to fetch, or say how weights are stored and calls answered. None is architecture.
_NOT_ARCHITECTURE = re.compile(
    r"_.*|.*_implementation|auto_map|custom_pipelines|architectures|quantization_config|.*dtype"
    r"|model_type|transformers_.*|return_dict|output_attentions|output_hidden_states|use_cache"
)
_WIDTH, _HEADS, _LAYERS, _EXPERTS = 64, 4, 2, 4
_NEVER_NULL = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")
_TRIED_SIZES = (8, 16, 32, 64, 128, 256, *range(1, 8), 12, 24, 48, 96)
_LIKE_A_RANK = "(head_dim|lora_rank|state|state_size)$"
_FEW_TOKENS, _MORE_TOKENS = 3, 24


def transformers() -> Any:
    """Return the library, which is optional and slow to import."""
    try:
        import transformers as library
    except ImportError as error:
        raise MinrankError(f"This needs Hugging Face transformers. {_INSTALL}") from error
    if tuple(map(int, library.__version__.split(".")[:2])) < _OLDEST:
        raise MinrankError(
            f"This needs transformers 5.4 or later, not {library.__version__}. {_INSTALL}"
        )
    return library


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the library's advice. What matters of it is checked here, and raised."""
    logging = transformers().logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def causal_family(name: str, source: str) -> str:
    """Return the family, or its language model if it also reads images. `source` named it."""
    library = transformers()
    known = library.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if name in library.CONFIG_MAPPING:
        text = library.CONFIG_MAPPING[name].sub_configs.get("text_config")
        name = getattr(text, "model_type", "") or name
    if name not in known:
        exists = name in library.CONFIG_MAPPING
        raise MinrankError(
            f"{source} is no causal language model of transformers {library.__version__}."
            f"{'' if exists else did_you_mean(name, known)} Choose a family such as llama, qwen3 "
            "or mamba2. A checkpoint's own code is never run."
        )
    return name


def read_fields(checkpoint: str) -> Fields:
    """Return the config.json of a folder or a hub name, without its weights or its code."""
    path = Path(os.path.expanduser(checkpoint))  # noqa: PTH111  Path's raises on an unknown user.
    try:
        if not path.exists():
            import huggingface_hub as hub

            cached = hub.try_to_load_from_cache(checkpoint, "config.json")
            if not isinstance(cached, str):
                cached = hub.hf_hub_download(checkpoint, "config.json")
            path = Path(cached)
        stored = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
        stored = stored.get("text_config") or stored
        kind = str(stored["model_type"])
    except Exception as error:  # The hub's HTTP library changes between its releases.
        raise MinrankError(
            f"model.like={checkpoint} gives no config.json with a model_type "
            f"({first_line(error)[:120]}). Give a folder that save_pretrained wrote, or a name on "
            "the Hugging Face hub."
        ) from error
    # Infinity is written as {"__float__": "Infinity"}. It is the default wherever it occurs.
    usable = {k: v for k, v in stored.items() if "Infinity" not in json.dumps(v)}
    return _architecture(usable) | {"model_type": kind}


def _architecture(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if not _NOT_ARCHITECTURE.fullmatch(name)}


def field_names(family: str) -> dict[str, str]:
    """Return the field that each name stands for, since some have two."""
    cls = transformers().CONFIG_MAPPING[family]
    own = {field.name: field.name for field in dataclasses.fields(cls)}
    return _architecture(own | {k: v for k, v in cls.attribute_map.items() if v in own})


def small_fields(family: str, given: Fields, seq_len: int) -> Fields:
    """Return our small default. Its other sizes follow the width and the heads, if those are given."""
    names, cls = field_names(family), transformers().CONFIG_MAPPING[family]

    def chosen(name: str, default: int) -> int:
        value = given.get(names.get(name, name))
        return value if isinstance(value, int) and value > 0 else default

    width, heads = chosen("hidden_size", _WIDTH), chosen("num_attention_heads", _HEADS)
    head, inner = max(1, width // heads), chosen("expand", chosen("mamba_expand", 2)) * width
    layers = chosen("num_hidden_layers", _layers_of_each_kind(family))
    # Latent attention has a key and a value for each head.
    groups = heads if heads % 2 or "kv_lora_rank" in names else heads // 2
    sizes = {
        "hidden_size": width,
        "num_hidden_layers num_layers decoder_layers": layers,
        "num_attention_heads num_heads decoder_attention_heads mamba_n_heads mamba_num_heads "
        "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads": heads,
        "num_key_value_heads": groups,
        "head_dim v_head_dim qk_nope_head_dim query_pre_attn_scalar linear_key_head_dim "
        "linear_value_head_dim linear_head_dim index_head_dim global_head_dim": head,
        "qk_rope_head_dim rotary_dim": 2 * max(1, head // 4),
        "kv_lora_rank q_lora_rank": max(1, width // 2),
        "intermediate_size intermediate_size_mlp ffn_dim decoder_ffn_dim dff": 3 * width,
        "num_experts n_routed_experts num_local_experts moe_num_experts": _EXPERTS,
        "num_experts_per_tok moe_topk moe_k": _EXPERTS // 2,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "moe_shared_expert_intermediate_size": width,
        "hidden_size_per_layer_input": head,
        "n_group topk_group n_groups mamba_n_groups first_k_dense_replace": 1,
        "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size": 16,
        "mamba_d_ssm": inner,
        "mamba_head_dim": inner // heads,
        # transformers' own loss is given a sequence together with its last target.
        "max_position_embeddings": seq_len + 1,
    }
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    small = {names[n]: size for each, size in sizes.items() for n in each.split() if n in names}
    # A null default mostly follows from other fields, and a zero switches a part off.
    small = {name: size for name, size in small.items() if defaults[name] or name in _NEVER_NULL}
    mixed = [layer % 2 for layer in range(layers)]
    exceptions: dict[str, Fields] = {
        "mamba2": {"head_dim": inner // chosen("num_heads", heads)},
        "bamba": {"attn_layer_indices": list(range(1, layers, 2))},
        "granitemoehybrid": {"layer_types": [("mamba", "attention")[odd] for odd in mixed]},
        "lfm2_moe": {"layer_types": [("conv", "full_attention")[odd] for odd in mixed]},
        "zamba2": {"layers_block_type": [("mamba", "hybrid")[odd] for odd in mixed]},
        "gpt_neo": {"attention_types": [[[("global", "local")[odd]], 1] for odd in mixed]},
        "gemma3n_text": {"num_kv_shared_layers": 0},
        "dots1": {"n_shared_experts": 1},
        "xlstm": {"qk_dim_factor": 1.0},
    }
    return small | exceptions.get(family, {})


@cache
def _layers_of_each_kind(family: str) -> int:
    """A hybrid needs enough layers to reach its first attention."""
    with quietly():
        kinds = getattr(transformers().CONFIG_MAPPING[family](), "layer_types", None) or []
    kinds = [kind.replace("sliding", "full") for kind in kinds]
    return max([_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])


def vocabulary_fields(family: str, size: int) -> Fields:
    """Another vocabulary's ids mean nothing here, and a padding token's embedding never trains."""
    own: Fields = {}
    for field in dataclasses.fields(transformers().CONFIG_MAPPING[family]):
        if field.name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            own[field.name] = None if "None" in str(field.type) else 0
        elif field.name in ("vocab_size_per_layer_input", "unpadded_vocab_size"):
            own[field.name] = size
    return own | {field_names(family).get("vocab_size", "vocab_size"): size}


def make_config(family: str, fields: Fields) -> Any:
    return transformers().CONFIG_MAPPING[family](**copy.deepcopy(_architecture(fields)))


def build(family: str, fields: Fields) -> nn.Module:
    """Return the untrained model."""
    with quietly():
        network: nn.Module = transformers().AutoModelForCausalLM.from_config(
            make_config(family, fields), trust_remote_code=False, dtype=torch.get_default_dtype()
        )
    return network


@torch.no_grad()
def cache_size(network: Any, tokens: int) -> int | None:
    """Return how many numbers the model keeps after one sequence, if it has a cache."""
    x = torch.zeros(1, tokens, dtype=torch.long, device=network.device)
    with quietly():
        output = network(input_ids=x, use_cache=True)
    kept = [part for name, part in output.items() if re.search("cache|past|^state|mems", name)]
    return sum({id(tensor): tensor.numel() for tensor in _tensors(kept)}.values()) or None


def _tensors(held: object) -> Iterator[Tensor]:
    for leaf in leaves(held):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            yield leaf
        elif "Cache" in type(leaf).__name__ or "Layer" in type(leaf).__name__:
            yield from _tensors(vars(leaf))


def with_zero_weights(family: str, fields: Fields) -> nn.Module:
    """Return a model that runs in the memory of its largest weight, which all of them share."""
    with torch.device("meta"):
        network = build(family, fields)
    tensors = [*network.parameters(), *network.buffers()]
    zeros = torch.zeros(max(tensor.numel() for tensor in tensors), device="cpu")
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(zeros[: weight.numel()].view(weight.shape), False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    return network.eval()


def _try_out(family: str, fields: Fields, tokens: int = _FEW_TOKENS) -> object:
    """Return the shapes of the weights and the size of the cache, or a string that says what fails."""
    return _tried(family, json.dumps(fields, sort_keys=True), tokens)


@cache
def _tried(family: str, fields: str, tokens: int) -> object:
    """Many sizes pass a config's checks, and fail only when the model is called."""
    try:
        with (
            torch.device("cpu"),
            torch.random.fork_rng([]),
            warnings.catch_warnings(action="ignore"),
        ):
            network: Any = with_zero_weights(family, json.loads(fields))
            size = cache_size(network, tokens)
    except Exception as error:  # Each family fails in its own way.
        return first_line(error.__cause__ or error)
    is_rotary = any(name.endswith("inv_freq") for name, _ in network.named_buffers())
    if is_rotary and network.config.to_dict().get("head_dim") == 1:
        return "rotary positions turn pairs of numbers"
    return [(name, weight.shape) for name, weight in network.named_parameters()], size


def _two_sizes(family: str, fields: Fields, key: str) -> list[int]:
    """Return two that the field can take, or as many as were found."""
    taken = (n for n in _TRIED_SIZES if not isinstance(_try_out(family, fields | {key: n}), str))
    return list(islice(taken, 2))


def _why_no_size(family: str, fields: Fields, key: str) -> str | None:
    if len(sizes := _two_sizes(family, fields, key)) < 2:
        return "cannot vary while the other fields stay as they are"
    one, other = (fields | {key: size} for size in sizes)
    lengths = _FEW_TOKENS, _MORE_TOKENS
    if all(_try_out(family, one, n) == _try_out(family, other, n) for n in lengths):
        return "changes neither the weights nor the cache"
    return None


def require_size(family: str, fields: Fields, key: str, size: int) -> None:
    """Refuse a field that is no size of the model, and then a size that it cannot take."""
    sizes = _two_sizes(family, fields, key)
    if not sizes and isinstance(cause := _try_out(family, fields), str):
        raise MinrankError(
            f"{family} cannot be built with this config ({cause}). Correct model.config.*, or start "
            "from a checkpoint's config with model.like=NAME."
        )
    if problem := _why_no_size(family, fields, key):
        names = field_names(family)
        likely = [name for name in fields if name in names and re.search(_LIKE_A_RANK, name)]
        others = [name for name in likely if not _why_no_size(family, fields, name)]
        raise MinrankError(
            f"In {family}, model.rank_key={key} {problem}."
            f"{'' if key in (*names, 'head_dim') else did_you_mean(key, names)} Choose another "
            f"field, such as {', '.join(others) or names.get('hidden_size', 'its width')}."
        )
    if isinstance(cause := _try_out(family, fields | {key: size}), str):
        raise UnsupportedRank(
            f"{family} cannot take {key}={size} ({cause}). Choose another rank, such as "
            f"{sizes[0]} or {sizes[1]}."
        )


def refuse_unread_fields(family: str, fields: Fields, given: Fields) -> None:
    """A config keeps any name. One that it does not declare must show by changing the model."""
    names = field_names(family)
    for name in (name for name in given if name not in names):
        if _NOT_ARCHITECTURE.fullmatch(name):
            raise MinrankError(f"model.config.{name} is not part of an architecture. Remove it.")
        others = {other: value for other, value in fields.items() if other != name}
        with_it, without = _try_out(family, fields), _try_out(family, others)
        if with_it == without and (
            isinstance(without, str)
            or make_config(family, fields).to_dict() | {name: None}
            == make_config(family, others).to_dict() | {name: None}
        ):
            hint = did_you_mean(name, names) or f" It has {', '.join(others)} and more."
            raise MinrankError(f"model.config.{name} is not a field of {family}.{hint}")
