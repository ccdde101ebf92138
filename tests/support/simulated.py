"""Runs with made-up scores, to test verdicts and searches without training."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

import minrank
from minrank.verdicts.evidence import EFFORT, Evidence
from minrank.verdicts.judge import judge

RELATIVE = minrank.Criterion(tolerance=0.02, absolute=True, baseline=2.0)


def scored_run(rank, seed, second, third, criterion=RELATIVE, settings=(), **fields):
    """Return a run and its scores."""
    settings = {"rank": rank, "seed": seed, "optimizer.lr": 0.01, "trainer.max_steps": 100} | dict(
        settings
    )
    scores = {"validation": np.asarray(second, float), "test": np.asarray(third, float)}
    measured = [
        {"loss": 1.0, criterion.metric: float(part.mean()), "standard_error": 0.0}
        for part in scores.values()
    ]
    run = minrank.Run(
        folder=Path(),
        run_id=hashlib.sha256(repr(settings).encode()).hexdigest()[:16],
        settings=settings,
        status="ok",
        cause=None,
        solved=None,
        steps=100,
        validation=measured[0],
        metrics=measured[1],
        criterion=asdict(criterion),
        signature=None,
        bound=None,
        spectrum=None,
        resumed_from=0,
        device="cpu",
        versions={},
        commit=None,
        **fields,
    )
    return run, scores


def evidence_of(pairs):
    return Evidence([run for run, _ in pairs], {r.run_id: s for r, s in pairs}, effort=EFFORT)


def noisy_sweep(excess, rng, *, seeds=4, sequences=200, seed_noise=0.01, sequence_noise=0.1):
    """`excess` maps a rank to its true loss over 1. Sequences differ in how hard they are, too."""
    hardness = rng.normal(0, 0.5, (2, sequences))
    pairs = []
    for rank, true in excess.items():
        own = hardness + rng.normal(0, sequence_noise, hardness.shape)
        for seed in range(seeds):
            pairs.append(scored_run(rank, seed, *(1 + true + rng.normal(0, seed_noise) + own)))
    return evidence_of(pairs)


LOSSES = {
    "normal": lambda rng, n: rng.normal(1, 1, n),
    "lognormal, sigma 1": lambda rng, n: rng.lognormal(-0.5, 1, n),
    "lognormal, sigma 2": lambda rng, n: rng.lognormal(-2, 2, n),
    "1% large": lambda rng, n: rng.exponential(0.5, n) + 50 * (rng.random(n) < 0.01),
    "whole sequences": lambda rng, n: 100.0 * (rng.random(n) < 0.01),
    "two seeds": lambda rng, n: rng.normal(1, 1, n),
}
"""Each draws the losses of n sequences, with a mean of 1."""


def on_the_boundary(kind, sequences, relative, rng):
    """Return what is said of a rank whose true loss is exactly as large as is allowed."""
    sizes = {"validation": sequences, "test": sequences, "training": max(0, 400 - 2 * sequences)}
    drawn = {part: LOSSES[kind](rng, size) for part, size in sizes.items() if size}

    def run_of(rank, seed, criterion, loss):
        scores = {part: loss(values) for part, values in drawn.items()}
        return scored_run(rank, seed, scores["validation"], scores["test"], criterion)[0], scores

    if kind == "whole sequences" and not relative:
        accuracy = minrank.Criterion(metric="accuracy", target=0.99, maximize=True)
        pairs = [run_of(1, 0, accuracy, lambda losses: 1 - losses / 100)]
    elif not relative:
        pairs = [run_of(1, 0, minrank.Criterion(target=1.0), lambda losses: losses)]
    else:
        seeds, noise = (2, 0.002) if kind == "two seeds" else (4, 0.0002)
        pairs = []
        for seed in range(seeds):
            level = 1 + rng.normal(0, noise)
            pairs.append(run_of(1, seed, RELATIVE, lambda losses, at=level: at + 0.02 * losses))
            pairs.append(run_of(2, seed, RELATIVE, np.ones_like))
    return judge(evidence_of(pairs), {}).row(1).state


class Guesser(minrank.Model):
    """Its input is its output, so that a test can choose what it predicts."""

    def __init__(self):
        signature = minrank.Signature(
            seq_len=1, input_size=4, output_size=4, outputs="labels", per_sequence=True
        )
        super().__init__(signature=signature, rank=1)

    def forward(self, x):
        return x[:, 0]


def guessed_labels(size, rng):
    """Four classes, one of them rare, and guesses of which a fifth are at random."""
    labels = rng.choice(4, size, p=[0.5, 0.3, 0.15, 0.05])
    guesses = np.where(rng.random(size) < 0.2, rng.integers(4, size=size), labels)
    return {"x": torch.eye(4)[guesses][:, None], "y": torch.from_numpy(labels)}


def macro_f1(guesses, labels):
    table = np.bincount(4 * labels + guesses, minlength=16).reshape(4, 4)
    return float(np.mean(2 * table.diagonal() / np.maximum(1, table.sum(0) + table.sum(1))))
