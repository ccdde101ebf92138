"""The process that talks to W&B: `python -m minrank.tracking.client OUT [offline]`.

It follows the run folders until it reads a line, then publishes the summary and ends. Each run is
logged from its first step, so publishing again after any interruption gives the same W&B run. It
reports progress as JSON lines.
"""

import hashlib
import json
import os
import shutil
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb
from filelock import FileLock
from wandb.sdk.lib.wbauth import authenticate_session

from minrank.config.catalog import Settings
from minrank.errors import first_line
from minrank.reports.labels import Labels, describe
from minrank.reports.sweep import Sweep, read_sweep
from minrank.reports.tables import shared_settings
from minrank.reports.verdict import metric_name
from minrank.results.files import DamagedFile, read_json, write_json
from minrank.results.out import OutFolder
from minrank.results.run import Run
from minrank.tracking.process import kill_descendants

_MOST_LIVE = 32
_CLOSING_AT_ONCE = 8
_POLL_SECONDS = 0.3


class Client:
    def __init__(self, folder: OutFolder, mode: str) -> None:
        self.folder, self.mode = folder, mode
        self.manifest = folder.read_manifest()
        contents = folder.read()
        self.waiting = {run.run_id: run.settings for run in contents.runs}
        self.waiting |= {spec.run_id: spec.settings for spec in contents.pending}
        self.labels = Labels(list(self.waiting.values()))
        self.live: dict[str, tuple[wandb.Run, int]] = {}
        self.closer = ThreadPoolExecutor(_CLOSING_AT_ONCE)
        self.closing: list[Future[None]] = []

    def follow(self) -> None:
        """Publish the runs that have ended and, online, the curves of those that have not."""
        for run_id, settings in list(self.waiting.items()):
            files = self.folder.run(run_id)
            with suppress(DamagedFile):
                if result := files.read_result():
                    del self.waiting[run_id]
                    self._publish(result)
                elif (
                    self.mode == "online"
                    and files.history.exists()
                    and (run_id in self.live or len(self.live) < _MOST_LIVE)
                ):
                    self._log_history(run_id, settings)

    def finish(self) -> None:
        for run, _ in self.live.values():
            run.finish(exit_code=1)
        # The summary's tables are artifacts, and a fault in those can crash the whole client.
        self._drain(0)
        sweep = read_sweep(self.folder)
        if sweep.runs and len(sweep.runs) + len(sweep.pending) > 1:
            self._publish_summary(sweep)
        self._drain(0)

    def _drain(self, left: int) -> None:
        while len(self.closing) > left:
            self.closing.pop(0).result()

    def _publish(self, result: Run) -> None:
        digest = _digest([result.status, result.cause, result.steps, result.metrics])
        if self._published(result.run_id) == digest:
            return
        run = self._log_history(result.run_id, result.settings)
        del self.live[result.run_id]
        run.config.update({"versions": result.versions, "commit": result.commit})
        run.summary.update(
            {key: getattr(result, key) for key in ("status", "solved", "steps", "cause")}
        )
        self._close(run, digest, exit_code=int(result.status != "ok"))

    def _log_history(self, run_id: str, settings: Settings) -> wandb.Run:
        history = self.folder.run(run_id).read_history()
        if run_id not in self.live:
            shown = {key: settings[key] for key in ("model", "task")}
            name = f"{shown['model']}/{shown['task']} {self.labels.name(settings)}"
            self.live[run_id] = self._open(run_id, name, "train", settings | {"run_id": run_id}), 0
        run, logged = self.live[run_id]
        for row in history[logged:]:
            run.log(
                {k: v for k, v in row.items() if k != "step"}, step=int(row["step"]), commit=True
            )
        self.live[run_id] = run, len(history)
        return run

    def _publish_summary(self, sweep: Sweep) -> None:
        rows, run_id = sweep.rows(), f"sweep-{self.manifest['id']}"
        digest = _digest(rows)
        if self._published(run_id) == digest:
            return
        config = shared_settings(sweep) | {"swept": self.labels.swept}
        run = self._open(run_id, f"{self.manifest['name']} summary", "summary", config)
        columns: list[str | int] = list(dict.fromkeys(key for row in rows for key in row))
        data = [[row.get(str(column)) for column in columns] for row in rows]
        logged: dict[str, Any] = {
            "results": wandb.Table(columns=columns, data=data, allow_mixed_types=True)
        }
        for metric in dict.fromkeys(verdict.metric for verdict in sweep.verdicts):
            points = [
                [row.rank, row.median, describe(verdict.settings) or "median over seeds"]
                for verdict in sweep.verdicts
                for row in verdict.ranks
                if verdict.metric == metric and row.ok
            ]
            name = "rank_curve" if "rank_curve" not in logged else f"rank_curve_{metric}"
            curve = wandb.Table(columns=["rank", metric, "setting"], data=points)
            logged[name] = wandb.plot.line(
                curve, "rank", metric, "setting", f"{metric_name(metric)} by rank"
            )
        run.log(logged)
        for verdict in sweep.verdicts:
            suffix = f" ({describe(verdict.settings)})" if verdict.settings else ""
            run.summary[f"verdict{suffix}"] = verdict.sentence
            run.summary[f"smallest_solving_rank{suffix}"] = verdict.smallest_solving_rank
        self._close(run, digest, exit_code=0)

    def _open(self, run_id: str, name: str, job_type: str, config: Settings) -> wandb.Run:
        (self.folder.wandb / "published" / f"{run_id}.json").unlink(missing_ok=True)
        for earlier in self.folder.wandb.glob(f"*run-*-{run_id}"):
            shutil.rmtree(earlier)
        logger = self.manifest["wandb"]
        return wandb.init(
            id=run_id,
            name=name,
            job_type=job_type,
            group=f"{self.manifest['name'][:100]}-{self.manifest['id'][:6]}",
            project=logger["project"] or os.environ.get("WANDB_PROJECT") or "minrank",
            entity=logger["entity"],
            tags=logger["tags"] or None,
            config={key: value for key, value in config.items() if not key.endswith("._target_")},
            reinit="create_new",
            # The machine and the code of this process say nothing about the run.
            settings=wandb.Settings(
                mode=self.mode,  # type: ignore[arg-type]
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )

    def _close(self, run: wandb.Run, digest: str, exit_code: int) -> None:
        def close() -> None:
            url = run.project_url if self.mode == "online" else None
            run.finish(exit_code=exit_code)
            write_json(self.folder.wandb / "published" / f"{run.id}.json", {"digest": digest})
            _say(url=url)

        self._drain(_CLOSING_AT_ONCE - 1)
        self.closing.append(self.closer.submit(close))

    def _published(self, run_id: str) -> str | None:
        with suppress(DamagedFile):
            return read_json(self.folder.wandb / "published" / f"{run_id}.json").get("digest")
        return None


def _mode(offline: bool) -> str:
    """WANDB_MODE wins, then `wandb offline`, then whether there is a login."""
    settings = wandb.setup().settings
    if settings.mode == "disabled":
        return "disabled"
    if offline or settings.mode in ("offline", "dryrun"):
        return "offline"
    if authenticate_session(host=settings.base_url, source="minrank", prompt=False):
        return "online"
    if os.environ.get("WANDB_MODE"):
        raise RuntimeError(f"WANDB_MODE={settings.mode} needs `wandb login`")
    return "offline"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _say(**state: Any) -> None:
    os.write(sys.stdout.fileno(), json.dumps({"minrank": state}).encode() + b"\n")


def _listen(finish: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 64):
        finish.set()
    _end()


def _end() -> None:
    kill_descendants(os.getpid())
    os._exit(0)


def main(out: str, offline: str = "") -> None:
    finish = threading.Event()
    threading.Thread(target=_listen, args=(finish,), daemon=True).start()
    try:
        folder = OutFolder(Path(out))
        mode = _mode(bool(offline))
        _say(mode=mode)
        with FileLock(folder.wandb / ".lock", timeout=10):
            if mode != "disabled":
                client = Client(folder, mode)
                while not finish.wait(_POLL_SECONDS):
                    client.follow()
                client.follow()
                client.finish()
            wandb.teardown()
        _say(done=True)
    except Exception as error:
        _say(error=first_line(error))
    _end()


if __name__ == "__main__":
    main(*sys.argv[1:])
