"""Tiny modules with attention of many kinds, and batches for them."""

import math

import torch
from torch import nn
from torch.nn.functional import linear, scaled_dot_product_attention

WIDTH, HEADS, SIZE, WORDS = 32, 4, 8, 50
FAMILIES = ["bert", "modernbert", "t5", "vit", "wav2vec2", "whisper", "transformer", "nanogpt"]


def tokens(batch, length):
    """The first sequence is half padding."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, (length + 1) // 2 :] = 0
    return {"input_ids": torch.randint(3, WORDS, (batch, length)) * mask, "attention_mask": mask}


def family(name):
    """Return a model, and a function from a batch size and a length to a batch."""
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": 48}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.2}
    ids = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

    def decoder(b, n):
        return {"decoder_input_ids": torch.randint(3, WORDS, (b, max(1, n - 2)))}

    if name == "bert":
        return hf.BertForSequenceClassification(hf.BertConfig(**sizes, **ids)), tokens
    if name == "modernbert":
        config = hf.ModernBertConfig(**sizes, **ids, cls_token_id=1, sep_token_id=2)
        return hf.ModernBertModel(config), tokens
    if name == "t5":
        shape = {"d_model": WIDTH, "d_kv": SIZE, "num_heads": HEADS, "d_ff": 48, "num_layers": 1}
        config = hf.T5Config(**shape, **ids, decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config), lambda b, n: tokens(b, n) | decoder(b, n)
    if name == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **sizes))
        return model, lambda b, n: {"pixel_values": torch.randn(b, 3, 8, 8)}
    if name == "wav2vec2":
        front = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [8]}
        front |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**front, **sizes, **ids)), lambda b, n: {
            "input_values": torch.randn(b, 24 * n),
            "attention_mask": tokens(b, 24 * n)["attention_mask"],
        }
    if name == "whisper":
        shape = {"layers": 1, "attention_heads": HEADS, "ffn_dim": 32}
        both = {f"{side}_{key}": shape[key] for side in ("encoder", "decoder") for key in shape}
        both |= {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 20}
        config = hf.WhisperConfig(d_model=WIDTH, decoder_start_token_id=1, **both, **ids)
        model = hf.WhisperForConditionalGeneration(config)
        return model, lambda b, n: {"input_features": torch.randn(b, 6, 20)} | decoder(b, n)
    if name == "transformer":
        model = nn.Transformer(WIDTH, HEADS, 1, 1, 48)
        return model, lambda b, n: {
            "src": torch.randn(n, b, WIDTH),
            "tgt": torch.randn(n + 2, b, WIDTH),
            "src_key_padding_mask": tokens(b, n)["attention_mask"] == 0,
        }
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), Attention("nanogpt"))
    return model, lambda b, n: {"input": tokens(b, n)["input_ids"]}


class Attention(nn.Module):
    """The same causal attention, from the same weights, spelled in many ways."""

    def __init__(self, style):
        super().__init__()
        self.style = style
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.register_buffer("tril", torch.ones(32, 32).tril())

    def forward(self, x):
        (b, n, width), style = x.size(), self.style
        hidden = self.tril[:n, :n] == 0
        if style == "einsum":
            q, k, v = (x @ self.qkv.weight.T + self.qkv.bias).view(b, n, 3, HEADS, -1).unbind(2)
            scores = torch.einsum("bihd,bjhd->bhij", q * SIZE**-0.5, k).masked_fill(hidden, -1e9)
            return self.out(torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v).flatten(2))
        parts = [own.view(b, n, HEADS, width // HEADS) for own in self.qkv(x).split(WIDTH, 2)]
        if style == "heads_first":
            q, k, v = (own.permute(2, 0, 1, 3).reshape(-1, n, SIZE) for own in parts)
            scores = torch.bmm(q, k.transpose(1, 2)).masked_fill(hidden, -1e9) / SIZE**0.5
            y = torch.bmm(scores.softmax(2), v).view(HEADS, b, n, SIZE)
            return self.out(y.permute(1, 2, 0, 3).reshape(b, n, -1))
        q, k, v = (own.transpose(1, 2) for own in parts)
        if style == "rotary":
            q, k = turned(q), turned(k)
        if style == "grouped":
            k, v = k[:, :2], v[:, :2]
        if style in ("fused", "rotary", "grouped", "gated"):
            y = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=style == "grouped")
        else:
            scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(k.size(-1)))
            scores = scores.masked_fill(hidden, -math.inf)
            if style == "exp":
                weights = (scores - scores.amax(-1, keepdim=True)).exp()
                y = weights / weights.sum(-1, keepdim=True) @ v
            else:
                y = nn.functional.dropout(scores.softmax(-1), 0.1, self.training) @ v
        y = y.transpose(1, 2).contiguous().view(b, n, width)
        return self.out(y * x.sigmoid() if style == "gated" else y)

    def with_maps(self, x, maps):
        """The truncation by its definition, one head at a time."""
        n, heads = x.shape[1], []
        q, k, v = linear(x, self.qkv.weight, self.qkv.bias).view(-1, n, 3, HEADS, SIZE).unbind(2)
        for head in range(HEADS):
            unit = head // 2 if self.style == "grouped" else head
            query, key = q[:, :, head], k[:, :, unit]
            if self.style == "rotary":
                query, key = turned(query), turned(key)
            scores = query @ maps["queries"][unit] @ (key @ maps["keys"][unit]).mT / SIZE**0.5
            y = (
                (scores + self.tril[:n, :n].log()).softmax(-1)
                @ v[:, :, unit]
                @ maps["values"][unit]
            )
            heads.append(y @ maps["outputs"][unit].T + maps["offset"][unit])
        y = torch.cat(heads, -1)
        return self.out(y * x.sigmoid() if self.style == "gated" else y)


def turned(x):
    angles = torch.arange(x.shape[-2])[:, None] * 0.3
    return (
        x * angles.cos() + torch.cat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1) * angles.sin()
    )


class Planted(nn.Module):
    """A classifier whose two layers have heads of exactly these ranks."""

    def __init__(self, ranks=(2, 5), seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(Attention("fused") for _ in ranks)
        self.head = nn.Linear(WIDTH, 3)
        with torch.no_grad():
            for layer, rank in zip(self.layers, ranks, strict=True):
                turn = torch.linalg.qr(torch.randn(3, HEADS, SIZE, rank)).Q
                layer.qkv.weight.copy_(
                    (turn @ torch.randn(3, HEADS, rank, WIDTH)).view(-1, WIDTH) / 4
                )
                layer.out.weight.mul_(3)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x[:, -1] + x.mean(1))
