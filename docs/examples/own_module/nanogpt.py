"""A nanoGPT-style LightningModule with its own optimizer, on the characters of Python's help."""

from pydoc_data.topics import topics

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import minrank

BLOCK, VOCABULARY = 32, 128


class GPT(lightning.LightningModule):
    def __init__(self, n_embd: int = 64, n_head: int = 4) -> None:
        super().__init__()
        assert n_embd % n_head == 0
        self.n_head = n_head
        self.wte, self.wpe = nn.Embedding(VOCABULARY, n_embd), nn.Embedding(BLOCK, n_embd)
        self.ln_1, self.ln_2, self.ln_f = (nn.LayerNorm(n_embd) for _ in range(3))
        self.c_attn, self.c_proj = nn.Linear(n_embd, 3 * n_embd), nn.Linear(n_embd, n_embd)
        self.mlp = nn.Sequential(
            nn.Linear(n_embd, 4 * n_embd), nn.GELU(), nn.Linear(4 * n_embd, n_embd)
        )
        self.lm_head = nn.Linear(n_embd, VOCABULARY, bias=False)

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        x = self.wte(idx) + self.wpe.weight[: idx.shape[1]]
        q, k, v = (
            self.c_attn(self.ln_1(x)).unflatten(2, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        )
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).flatten(2))
        x = self.ln_f(x + self.mlp(self.ln_2(x)))
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(*batch)[1]

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_perplexity", self(*batch)[1].exp())

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Characters(Dataset):
    def __init__(self, text: str) -> None:
        self.ids = torch.tensor(list(text.encode("ascii", "ignore")))

    def __len__(self) -> int:
        return (len(self.ids) - 1) // BLOCK

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.ids[index * BLOCK : (index + 1) * BLOCK + 1]
        return window[:-1], window[1:]


text = Characters(topics["specialnames"] + topics["types"])

found = minrank.find(model=GPT, data=text, settings={"find.key": "model.n_embd"})
