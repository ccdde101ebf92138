"""`model=transformers` and large corpora: `python benchmarks/language.py COMMAND`.

  steps                         a step, against a hand-written loop over the same model
  corpus [GB] [TOKENIZER]       the peak memory of tokenising a corpus and training on it (Linux)
  shipped FOLDER TEXT [LENGTH]  the test loss of a run's hf/, by transformers alone

Times are CPU time on one thread. `shipped` imports no minrank, and so runs in any environment.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np

BATCH, LENGTH, ROUNDS = 16, 64, 3
STEPS = {1024: 50, 50_257: 5}


def steps() -> None:
    import torch
    import transformers

    import minrank

    torch.set_num_threads(1)
    training_step = minrank.Transformers.training_step

    def through_minrank(folder: Path, vocabulary: int) -> list[float]:
        """Return the times from the start of each step to the start of the next."""
        starts = []

        def timed(*arguments: object) -> torch.Tensor:
            starts.append(time.process_time())
            return training_step(*arguments)

        settings = {"task.path": folder / "ids.bin", "task.vocab_size": vocabulary}
        settings |= {"trainer.max_steps": STEPS[vocabulary] + 2, "trainer.validation": 0}
        settings |= {"trainer.eval_every": 10**6, "task.test_characters": 1}
        with patch.object(minrank.Transformers, "training_step", timed):
            (run,) = minrank.sweep(
                model="transformers",
                task="text",
                rank=[16],
                settings=settings,
                out=tempfile.mkdtemp(dir=folder),
                logger="csv",
                launcher="basic",
                progress=False,
            ).runs
        transformers.AutoConfig.from_pretrained(run.folder / "hf").save_pretrained(folder)
        return [b - a for a, b in pairwise(starts[1:])]

    def by_hand(folder: Path, vocabulary: int) -> list[float]:
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
        optimizer = torch.optim.Adam(model.parameters(), 0.008, fused=True)
        ids = torch.from_numpy(np.fromfile(folder / "ids.bin", np.uint16).astype(np.int64))
        starts = []
        for _ in range(STEPS[vocabulary] + 2):
            starts.append(time.process_time())
            rows = ids[torch.randint(len(ids) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
            logits = model(rows[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
            del logits
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return [b - a for a, b in pairwise(starts[1:])]

    for vocabulary in STEPS:
        with tempfile.TemporaryDirectory() as name:
            os.environ["XDG_CACHE_HOME"] = name
            ids = np.random.default_rng(0).integers(vocabulary, size=50_000, dtype=np.uint16)
            ids.tofile(Path(name, "ids.bin"))
            ours, theirs = [], []
            # They take turns, so that a change in the machine's load meets both.
            for _ in range(ROUNDS):
                ours += through_minrank(Path(name), vocabulary)
                theirs += by_hand(Path(name), vocabulary)
        print(
            f"{vocabulary:,} tokens: {1000 * statistics.fmean(ours):.1f} ms against "
            f"{1000 * statistics.fmean(theirs):.1f} by hand, {sum(ours) / sum(theirs):.3f} times"
        )


def corpus(gigabytes: str = "2", tokenizer: str = "bpe") -> None:
    """The text is one file: shuffled lines of Python's documentation strings, over and over."""
    from minrank.tasks.corpora import read_corpus

    lines = read_corpus("python_docs", 0).decode(errors="ignore").splitlines(keepends=True)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "text.txt").open("wb") as file:
            while file.tell() < float(gigabytes) * 1e9:
                file.write("".join(lines[row] for row in rng.permutation(len(lines))).encode())
        command = [sys.executable, "-m", "minrank", "train", "model=transformers", "task=text"]
        command += ["task.path=text.txt", f"task.tokenizer={tokenizer}", "trainer.max_steps=100"]
        command += ["logger=csv", "hydra/launcher=basic", "out=out"]
        subprocess.run(command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": folder}, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{gigabytes} GB with {tokenizer}: a peak of {used.ru_maxrss * 1024 / 1e9:.2f} GB resident, "
        f"and {used.ru_utime + used.ru_stime:.0f} s of CPU"
    )


def shipped(folder: str, text: str, length: str = str(LENGTH)) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, span = AutoTokenizer.from_pretrained(folder), int(length) + 1
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer(Path(text).read_text(encoding="utf-8"), add_special_tokens=False).input_ids
    rows = torch.tensor(ids[: len(ids) // span * span]).view(-1, span)
    with torch.no_grad():
        total = sum(len(some) * model(some, labels=some).loss.item() for some in rows.split(BATCH))
    print(f"{total / len(rows):.4f} nats per token, on {rows.numel():,} tokens")


if __name__ == "__main__":
    commands = {command.__name__: command for command in (steps, corpus, shipped)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
