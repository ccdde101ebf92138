"""A small ViT on scikit-learn's digits, as images of 1 x 8 x 8."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import minrank


class ViT(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.patches = heads, nn.Conv2d(1, width, 2, stride=2)
        self.places = nn.Parameter(0.3 * torch.randn(16, width))
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * heads * head_dim))
        self.out = nn.Sequential(nn.Linear(heads * head_dim, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).mT + self.places
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(
            functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )
        return self.head((x + self.mlp(x)).mean(1))


digits = load_digits()
images = TensorDataset(
    torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
)

found = minrank.find(
    model=lambda rank: ViT(32, 2, rank), data=images, metric="accuracy", tolerance=0.03
)
