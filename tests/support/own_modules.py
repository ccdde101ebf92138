"""Modules and data as a user would write them, with no word of minrank."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


class Head(nn.Module):
    def __init__(self, head_dim, width=6, dropout=0.0):
        super().__init__()
        self.query, self.key = (nn.Linear(width, head_dim, bias=False) for _ in range(2))
        self.value, self.dropout = nn.Linear(width, width, bias=False), nn.Dropout(dropout)

    def forward(self, x):
        scores = self.query(x) @ self.key(x).transpose(1, 2)
        return self.dropout(scores.softmax(-1)) @ self.value(x)


class Classifier(nn.Module):
    def __init__(self, rank, classes=3):
        super().__init__()
        self.head, self.norm, self.out = Head(rank), nn.BatchNorm1d(6), nn.Linear(6, classes)

    def forward(self, x):
        return self.out(self.norm((x + self.head(x)).mean(1)))


def planted(rank=2, count=600, seed=0):
    generator = torch.Generator().manual_seed(seed)
    left, right = (torch.linalg.qr(torch.randn(6, rank, generator=generator))[0] for _ in range(2))
    x = torch.randn(count, 5, 6, generator=generator)
    return TensorDataset(x, (x @ left @ (x @ right).transpose(1, 2)).softmax(-1) @ x)


def labelled(count=300, seed=0):
    x = torch.randn(count, 5, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.mean(1)[:, :3].argmax(1))
