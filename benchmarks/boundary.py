"""The part of calibration.py that puts the truth on the boundary, where any call is a wrong one."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import minrank
from minrank.training.evaluation import score
from minrank.verdicts.judge import judge

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
import simulated

LENGTH, BLOCK = 64, 8
Trial = Callable[[int, np.random.Generator], str | None]


class MacroF1(minrank.Task):
    criterion = minrank.Criterion(metric="f1", target=0.0, maximize=True)

    def metrics(self, prediction: torch.Tensor, batch: dict) -> dict[str, float]:
        return {"f1": simulated.macro_f1(prediction.argmax(-1).numpy(), batch["y"].numpy())}


def macro_f1_trial() -> Trial:
    task, model, cpu = MacroF1(), simulated.Guesser(), torch.device("cpu")
    everything = simulated.guessed_labels(4_000_000, np.random.default_rng(1))
    truth = task.metrics(everything["x"][:, 0], everything)["f1"]
    criterion = minrank.Criterion(metric="f1", target=truth, maximize=True)

    def trial(sequences: int, rng: np.random.Generator) -> str | None:
        scores = score(model, task, simulated.guessed_labels(sequences, rng), cpu, "test")[1]
        run, _ = simulated.scored_run(1, 0, scores["test"], scores["test"], criterion)
        return judge(simulated.evidence_of([(run, scores)]), {}).row(1).state

    return trial


def text_trials(trained_on: Path, tested_on: Path, out: Path) -> Iterator[tuple[str, Trial]]:
    """The truth is the loss on all of a text that was not trained on. A test set is some of its blocks."""
    found = minrank.sweep(
        model="lm",
        task="text",
        rank=[1, 16],
        settings={"task.path": str(trained_on), "trainer.max_steps": 300},
        out=out,
        logger="csv",
        progress=False,
    )
    text, span = np.frombuffer(tested_on.read_bytes(), np.uint8), BLOCK * (LENGTH + 1)
    tokens = torch.tensor(text[: len(text) // span * span]).long().view(-1, LENGTH + 1)
    losses = {}
    for run in found.runs:
        model = minrank.load_model(run)
        with torch.no_grad():
            own = [
                cross_entropy(model(part[:, :-1]).mT, part[:, 1:], reduction="none").mean(1)
                for part in tokens.split(256)
            ]
        losses[run.rank] = torch.cat(own).double().view(-1, BLOCK).numpy()

    def trial(criterion: minrank.Criterion, sequences: int, rng: np.random.Generator) -> str | None:
        blocks = rng.integers(len(losses[1]), size=(2, sequences // BLOCK))
        groups = np.arange(blocks.shape[1]).repeat(BLOCK)
        pairs = []
        for rank in [1] if criterion.target else [1, 16]:
            parts = losses[rank][blocks].reshape(2, -1)
            run, scores = simulated.scored_run(rank, 0, *parts, criterion)
            pairs.append((run, scores | {"validation_groups": groups, "test_groups": groups}))
        return judge(simulated.evidence_of(pairs), {}).row(1).state

    truth = {rank: float(own.mean()) for rank, own in losses.items()}
    yield "real text, a target", partial(trial, minrank.Criterion(target=truth[1]))
    yield "real text, relative", partial(trial, minrank.Criterion(tolerance=truth[1] - truth[16]))


def wrong_calls(out: Path, tries: int, seed: int, texts: list[Path] | None) -> None:
    trials: list[tuple[str, Trial]] = [
        (
            f"{kind}, {'relative' if relative else 'a target'}",
            lambda n, rng, kind=kind, relative=relative: simulated.on_the_boundary(
                kind, n, relative, rng
            ),
        )
        for kind in simulated.LOSSES
        for relative in (False, True)
        if relative or kind != "two seeds"
    ]
    trials.append(("macro-F1, a target", macro_f1_trial()))
    if texts:
        trials += text_trials(*texts, out / "text")
    print("| losses | enough at 100 | too small at 100 | enough at 1,000 | too small at 1,000 |")
    for name, trial in trials:
        rng, shares = np.random.default_rng(seed), []
        for sequences in (100, 1000):
            states = Counter(trial(sequences, rng) for _ in range(tries))
            shares += [f"{states[state] / tries:.1%}" for state in ("enough", "short")]
        print(f"| {name} | {' | '.join(shares)} |", flush=True)
