"""How long the dashboard takes to open 2,000 runs, in Chromium: `python benchmarks/dashboard.py`."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

import minrank
from minrank.config.run_settings import RunSettings
from minrank.store.out import OutFolder

RUNS = 2000


def fill(out: Path) -> None:
    """Train 16 runs, and store each again under other seeds."""
    trained = minrank.sweep(
        rank=[1, 2, 4, 8], grid={"seq_len": [4, 6, 8, 12]}, out=out, logger="csv", progress=False
    )
    stored = OutFolder(out)
    for run in trained.runs:
        for seed in range(1, RUNS // len(trained.runs)):
            spec = RunSettings.from_flat(run.settings | {"seed": seed})
            folder = stored.run(spec.run_id)
            shutil.copytree(run.folder, folder.path)
            folder.write_settings(spec)
            folder.write_result(replace(run, run_id=spec.run_id, settings=spec.flat))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        fill(Path(root, "sweep"))
        started = time.perf_counter()
        count = len(
            [json.loads(file.read_bytes()) for file in Path(root).glob("*/runs/*/result.json")]
        )
        reading = time.perf_counter() - started
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        command = [sys.executable, "-m", "minrank", "dashboard", root, "port=0"]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address, token = re.search(
                    r"(http\S+)(\?token=\S+)", server.stdout.readline()
                ).groups()
                for name, path, shown in (
                    ("start and list", token, "#entries a"),
                    ("open the sweep", "results?in=sweep", "#runs a"),
                ):
                    page.goto(address + path)
                    page.wait_for_selector(shown)
                    seconds = time.perf_counter() - started
                    print(
                        f"{name}: {seconds:.2f} s, {seconds / reading:.0f}x just parsing {count} results"
                    )
                    started = time.perf_counter()
                page.wait_for_selector(".chart svg")
                print(f"its first chart: {time.perf_counter() - started:.2f} s later")
            finally:
                server.terminate()
