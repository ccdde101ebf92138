"""Models and tasks that misbehave, or that a stack could get wrong."""

import os
import signal

import torch
from torch import nn

import minrank


class OwnStep(minrank.SoftmaxAttention):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) ** (1 + self.global_step % 3)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.7)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Dropout(minrank.SoftmaxAttention):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.2, self.training))


class Stateful(minrank.Model):
    """Has running statistics, a random buffer, a frozen weight and a shared weight."""

    def __init__(self, *, signature, rank):
        super().__init__(signature=signature, rank=rank)
        self.norm = nn.BatchNorm1d(signature.seq_len)
        self.register_buffer("features", torch.randn(signature.input_size, rank))
        self.gain = nn.Parameter(torch.rand(rank), requires_grad=False)
        self.first, self.second = nn.Linear(rank, rank), nn.Linear(rank, rank)
        self.second.weight = self.first.weight
        self.out = nn.Linear(rank, signature.output_size)

    def forward(self, x):
        return self.out(self.second(self.first(self.norm(x) @ self.features * self.gain).tanh()))


class HiddenState(minrank.SoftmaxAttention):
    def __init__(self, *, signature, rank):
        super().__init__(signature=signature, rank=rank)
        self.gain = torch.rand(signature.input_size)

    def forward(self, x):
        return super().forward(x * self.gain)


class RaisesAtRankTwo(minrank.SoftmaxAttention):
    def forward(self, x):
        if self.rank == 2 and self.training and not os.environ.get("MENDED"):
            raise ValueError("<b>rank two</b> is cursed")
        return super().forward(x)


class DiesAtRankTwo(minrank.SoftmaxAttention):
    def forward(self, x):
        if self.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


class Tokens(minrank.Teacher):
    @property
    def signature(self):
        return minrank.Signature(seq_len=8, input_size=50, output_size=50, inputs="tokens")


class Interrupting(minrank.Teacher):
    """Presses Ctrl-C a third of the way through, once."""

    armed = False

    def objective(self, prediction, batch, progress):
        if Interrupting.armed and progress > 1 / 3:
            Interrupting.armed = False
            signal.raise_signal(signal.SIGINT)
        return super().objective(prediction, batch, progress)
