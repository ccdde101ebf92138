"""How far the test loss of a run over two CPU processes is from that of one, also after a kill.

    python benchmarks/devices.py [SETTING ...]
    NODES=2 slurm/with-local-cluster python benchmarks/devices.py --slurm [SETTING ...]

By default it trains a small Llama on Python's own documentation. To kill is to send SIGKILL to one of
the two processes once they have saved an evaluation, and then to repeat the command. One process
that adds up half batches shows what rounding alone does.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

import minrank

TRAIN = [sys.executable, "-m", "minrank", "train", "-m", "logger=csv", "trainer.accelerator=cpu"]
TRAIN += ["trainer.early_stop=false", "trainer.checkpoint_seconds=0.5"]
LLAMA = ["model=transformers", "rank=8", "task=text", "seq_len=32", "trainer.batch_size=8"]
LLAMA += ["trainer.max_steps=200", "trainer.eval_every=50"]


def workers(out: Path) -> list[psutil.Process]:
    """Return the processes that train into `out`. Each has the command line of its parent."""
    named = [
        own
        for own in psutil.process_iter(["cmdline"])
        if (words := own.info["cmdline"]) and words[0] == sys.executable and str(out) in words[-1]
    ]
    return [own for own in named if own.parent() in named]


def has_saved_a_step(out: Path) -> bool:
    return any(len(file.read_text().splitlines()) > 2 for file in out.glob("runs/*/history.csv"))


def train(out: Path, settings: list[str], *, kill: bool = False) -> minrank.Run:
    command = [*TRAIN, *settings, f"out={out}"]
    if kill:
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as first:
            while first.poll() is None and not has_saved_a_step(out):
                time.sleep(0.05)
            workers(out)[-1].kill()
        print(f"  exit {first.returncode}: {minrank.load_sweep(out).runs[0].cause}")
    subprocess.run(command, capture_output=True, check=True)
    return minrank.load_sweep(out).runs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    cases = {"two processes": ["trainer.devices=2"]}
    if arguments.slurm:
        cases |= {"SLURM, two processes": ["trainer.devices=2", "hydra/launcher=slurm"]}
        cases |= {"SLURM, two nodes": ["trainer.num_nodes=2", "hydra/launcher=slurm"]}
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("\n".join(topics.values())[:100_000], encoding="utf-8")
        settings = arguments.settings or [*LLAMA, f"task.path={text}"]
        settings += ["trainer.precision=64"] * arguments.float64
        alone = train(Path(folder, "one"), settings)
        one, half = alone.metrics["loss"], alone.settings["trainer.batch_size"] // 2
        print(f"one process: loss {one:.6f}", flush=True)
        in_halves = [f"trainer.batch_size={half}", "trainer.accumulate_grad_batches=2"]
        rounded = train(Path(folder, "halves"), [*settings, *in_halves]).metrics["loss"]
        print(f"one process, adding up half batches: off by {abs(rounded - one):.1e}", flush=True)
        for number, (name, more) in enumerate(cases.items()):
            for kill in (False, True):
                run = train(Path(folder, f"{number}-{kill}"), [*settings, *more], kill=kill)
                resumed = f", resumed from step {run.resumed_from}" if kill else ""
                print(f"{name}{resumed}: off by {abs(run.metrics['loss'] - one):.1e}", flush=True)


if __name__ == "__main__":
    main()
