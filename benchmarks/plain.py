"""The sweep as a researcher would write it with Hydra, Lightning and W&B alone.

It has minrank's default model, data, batch, optimizer and evaluation interval, and stores a
checkpoint, but makes no table or report. It is tuned as a careful user would: no progress bar, no
sanity check, one held-out batch, and no list of packages for W&B.
"""

import hydra
import lightning
import torch
import wandb
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.loggers import WandbLogger
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

ConfigStore.instance().store("plain", {"rank": 4, "seed": 0, "steps": 1000})
DIM, LENGTH, TRUE_RANK, TRAIN, HELD_OUT = 16, 8, 4, 1000, 500


def teacher_data() -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(1234)
    left, right = (torch.linalg.qr(torch.randn(DIM, TRUE_RANK)).Q for _ in range(2))
    kernel, value = 1.5 / TRUE_RANK**0.5 * left @ right.T, torch.randn(DIM, DIM) / DIM**0.5
    x = torch.randn(TRAIN + HELD_OUT, LENGTH, DIM)
    clean = (x @ kernel @ x.mT).softmax(-1) @ x @ value
    return x, clean + 0.1 * torch.randn_like(clean), clean


class Student(lightning.LightningModule):
    def __init__(self, rank: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.query, self.key, self.value = (
            nn.Parameter(0.01 * torch.randn(DIM, size)) for size in (rank, rank, DIM)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.query @ (x @ self.key).mT).softmax(-1) @ (x @ self.value)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        x, y, clean = batch
        prediction = self(x)
        self.log("loss", nn.functional.mse_loss(prediction, y))
        self.log("relative_excess_risk", (prediction - clean).square().sum() / clean.square().sum())

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@hydra.main(config_name="plain", version_base="1.3")
def main(config: DictConfig) -> None:
    folder = HydraConfig.get().runtime.output_dir
    x, y, clean = teacher_data()
    torch.manual_seed(config.seed)
    run = wandb.init(
        project="plain",
        dir=folder,
        config=OmegaConf.to_container(config),
        settings=wandb.Settings(x_save_requirements=False, silent=True),
    )
    trainer = lightning.Trainer(
        max_steps=config.steps,
        accelerator="cpu",
        logger=WandbLogger(experiment=run),
        val_check_interval=50,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        Student(config.rank, config.steps),
        DataLoader(TensorDataset(x[:TRAIN], y[:TRAIN]), 32, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(x[TRAIN:], y[TRAIN:], clean[TRAIN:]), HELD_OUT),
    )
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    run.finish()
    print(f"rank={config.rank} excess={trainer.callback_metrics['relative_excess_risk']:.3g}")


if __name__ == "__main__":
    main()
