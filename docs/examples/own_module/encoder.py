"""An nn.TransformerEncoder that tells whether a padded sequence's first token comes again."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import F1Score

import minrank


class Classifier(nn.Module):
    def __init__(self, head_dim: int, heads: int = 2) -> None:
        super().__init__()
        width = heads * head_dim
        self.tokens, self.places = nn.Embedding(21, width, padding_idx=0), nn.Embedding(12, width)
        layer = nn.TransformerEncoderLayer(width, heads, 32, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(width, 2)

    def forward(self, ids: Tensor, padding: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places.weight[: ids.shape[1]]
        return self.head(self.encoder(x, src_key_padding_mask=padding)[:, 0])


def collate(rows: list[Tensor]) -> dict[str, Tensor]:
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"ids": ids, "padding": ids == 0, "labels": (ids[:, 1:] == ids[:, :1]).any(1).long()}


def loader(count: int, shuffle: bool = False) -> DataLoader:
    rows = [torch.randint(1, 21, (length,)) for length in torch.randint(6, 13, (count,)).tolist()]
    return DataLoader(rows, batch_size=64, shuffle=shuffle, collate_fn=collate)


torch.manual_seed(0)
data = {"train": loader(8000, shuffle=True), "validation": loader(500), "test": loader(1000)}
f1 = F1Score("multiclass", num_classes=2, average="macro")

found = minrank.find(model=Classifier, data=data, metric=f1, tolerance=0.01)
