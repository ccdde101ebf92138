"""Tiny random models of each family, with a tokenizer, and with a rank planted in one head."""

import random
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import minrank
from minrank.pretrained.loading import quietly

WIDTH, HEADS, SIZE, CONTEXT = 32, 4, 8, 32
PLANTED = {"layer": 1, "head": 2, "rank": 3}
CAUSAL = ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "opt", "gemma3_text"]
ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta"]

_WORDS = "the rank of a head café naïve “quoted” costs €5 and — so on.\n it\n\n is low"
_SPECIAL = ["<s>", "<pad>", "</s>", "<mask>"]
_GROUPED = {"num_key_value_heads": 2, "head_dim": SIZE}
_OPTIONS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 12},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 24, "init_std": 0.2},
    "gemma3_text": _GROUPED
    | {
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 12,
    },
    "distilbert": {"hidden_dim": 48},
}


def tokenizer(causal):
    words = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A" if causal else "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = ("bos_token", "pad_token", "eos_token", "mask_token")
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, **dict(zip(names, _SPECIAL, strict=True))
    )


def auto(kind):
    return hf.AutoModelForCausalLM if kind in CAUSAL else hf.AutoModelForMaskedLM


@torch.no_grad()
def build(kind, seed=0):
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(
        kind,
        vocab_size=264,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_hidden_layers=2,
        intermediate_size=48,
        max_position_embeddings=66,
        initializer_range=0.2,
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
        **_OPTIONS.get(kind, {}),
    )
    model = auto(kind).from_config(config).eval()
    # Biases start at 0 and gains at 1, which would hide a mistake in reading them.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
    left, right = (torch.linalg.qr(torch.randn(n, PLANTED["rank"])).Q for n in (SIZE, WIDTH))
    query_rows(model, PLANTED["layer"], PLANTED["head"]).copy_(left @ right.T)
    return model


def trained(kind):
    """Return a model that has learned a little prose. Damage can lower a random model's loss."""
    model = build(kind)
    ids = torch.tensor(tokenizer(True)(prose(seed=9))["input_ids"][:1600]).view(-1, 32)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with torch.enable_grad():
        for step in range(40):
            optimizer.zero_grad()
            model(ids[step % 5 :: 5], labels=ids[step % 5 :: 5]).loss.backward()
            optimizer.step()
    return model


def query_rows(model, layer, head):
    """Return a view of one head's query weights. This shares no code with the product."""
    weights = [
        (name, weight)
        for name, weight in model.named_parameters()
        if name.endswith("weight")
        and any(f".{p}" in name for p in ("c_attn", "q_proj", "query", "q_lin"))
    ]
    name, weight = weights[layer]
    start = head * SIZE * (3 if "query_key_value" in name else 1)
    return (weight.T if "c_attn" in name else weight)[start : start + SIZE]


def save(model, folder):
    with quietly():
        model.save_pretrained(folder)
    tokenizer(model.config.model_type in CAUSAL).save_pretrained(folder)
    return folder


def prose(words=400, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS.split(" "), k=words)) + "\n"


def audit(checkpoint, text=None, out="out", **options):
    if text is None:
        text = Path("text.txt")
        text.write_text(prose(), encoding="utf-8")
    options = {"context": CONTEXT, "tokens": 16 * CONTEXT, "ranks": [4], "logger": "csv"} | options
    return minrank.audit_model(checkpoint, text, out=out, progress=False, **options)


def shrink(checkpoint, text=None, out="out", **options):
    if text is None:
        text = Path("text.txt")
        text.write_text(prose(), encoding="utf-8")
    options = {"context": 16, "tokens": 256, "curve": [], "logger": "csv"} | options
    return minrank.shrink_model(checkpoint, text, out=out, progress=False, **options)
