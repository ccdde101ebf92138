"""Searches on shuffled, overlapping windows, for the tests and benchmarks/windows.py."""

import numpy as np

import minrank

WIDTH = 6


def windows(rng, recordings, count, length, stride):
    """Return `count` windows of each recording of noise, and the recording of each."""
    series = rng.standard_normal((recordings, length + stride * (count - 1), WIDTH))
    which, number = np.divmod(rng.permutation(recordings * count), count)
    return series[which[:, None], stride * number[:, None] + np.arange(length)], which


def search(data, out, model, settings):
    found = minrank.find(
        data=data, model=model, settings=settings, out=out, logger="csv", progress=False
    )
    return found.verdicts[0]


def noise_verdict(seed, out, steps=100):
    """A coin labels each recording, and a model that has seen part of one can tell it again."""
    rng = np.random.default_rng(seed)
    recordings, stride = (20, 60, 30)[seed % 3], (1, 2, 3, 4, 8)[seed % 5]
    x, which = windows(rng, recordings, 600 // recordings, 16, stride)
    y = rng.permutation(recordings)[which] % 2
    settings = {"model.width": 32, "task.target_accuracy": 0.8, "trainer.max_steps": steps}
    return search((x, y), out, "block", settings)


def planted_verdict(seed, out, steps=500):
    """Return the rank of a head that labels each position, and the verdict. Some have one long series."""
    rng = np.random.default_rng(seed)
    recordings, stride, rank = (100, 1, 200)[seed % 3], (1, 2, 3, 5, 7)[seed % 5], 1 + seed % 4
    x, _ = windows(rng, recordings, 2000 // recordings, 8, stride)
    left, right = (np.linalg.qr(m)[0] for m in rng.standard_normal((2, WIDTH, rank)))
    weights = np.exp((x @ left) @ (x @ right).transpose(0, 2, 1))
    y = weights / weights.sum(-1, keepdims=True) @ x @ rng.standard_normal((WIDTH, 4))
    labels = (2 * y + rng.gumbel(size=y.shape)).argmax(-1)
    return rank, search((x, labels), out, "softmax", {"trainer.max_steps": steps})


def is_confirmed(verdict):
    return any(row.state == "enough" for row in verdict.ranks[: -1 if verdict.relative else None])


def is_plausible(rank, verdict):
    low, high = verdict.plausible_ranks or (None, None)
    return low is not None and low <= rank <= (high or rank)
