"""Models and callbacks as Lightning's users write them."""

import torch
from lightning import Callback

import minrank


class Logging(minrank.SoftmaxAttention):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("last_step", float(self.global_step))
        self.log("mean_step", float(self.global_step), on_step=False, on_epoch=True)
        self.log("loss", -1.0)
        return loss

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_mse", (self(batch["x"]) - batch["y"]).square().mean())


class Gated(minrank.SoftmaxAttention):
    def __init__(self, *, signature, rank, start=0.5):
        super().__init__(signature=signature, rank=rank)
        self.save_hyperparameters()
        self.gate = torch.nn.Parameter(torch.tensor(start))

    def forward(self, x):
        self.log("gate", self.gate)
        return self.gate * super().forward(x)


class Counting(Callback):
    """Stops after it has seen a number of evaluations."""

    def __init__(self, evaluations):
        self.evaluations, self.seen = evaluations, 0

    def on_validation_end(self, trainer, model):
        self.seen += 1
        trainer.should_stop = self.seen == self.evaluations

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class StopsAtSeven(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = trainer.global_step == 7

    def state_dict(self):
        return {"not plain": self}


class WarmsUpItself(torch.optim.SGD):
    def __init__(self, params, lr, warmup_steps: int = 5, momentum=0.0, weight_decay=0.0):
        super().__init__(params, lr=lr * (warmup_steps == 0))


class Recording(Callback):
    """Keeps the weights and the learning rate of every step."""

    weights, rates = [], []

    def on_train_start(self, trainer, model):
        Recording.weights, Recording.rates = [], []

    def on_train_batch_end(self, trainer, model, *arguments):
        self.weights.append({name: w.detach().clone() for name, w in model.named_parameters()})
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])


class RoundsAtTheEnd(minrank.SoftmaxAttention):
    def on_train_end(self):
        for weight in self.parameters():
            weight.data = (4 * weight.data).round() / 4


class Normed(minrank.Model):
    def __init__(self, *, signature, rank):
        super().__init__(signature=signature, rank=rank)
        self.first = torch.nn.Linear(signature.input_size, 4 * rank)
        self.norm = torch.nn.BatchNorm1d(signature.seq_len)
        self.out = torch.nn.Linear(4 * rank, signature.output_size)

    def forward(self, x):
        return self.out(self.norm(self.first(x)))
