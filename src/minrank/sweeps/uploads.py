"""A sweep in W&B: a run for each of its runs, and one for its summary.

Each run is logged from its first step, so publishing again after any interruption gives the same
W&B run.
"""

from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import wandb

from minrank.config.catalog import Settings
from minrank.errors import MinrankError
from minrank.store.run import History, Run
from minrank.store.sharing import for_sharing, without_folders
from minrank.sweeps.record import Sweep, shared_settings
from minrank.sweeps.results import SweepResults
from minrank.tracking.publisher import Orders
from minrank.tracking.uploads import Uploads, digest_of, table_of, with_sortable_keys
from minrank.verdicts.labels import Labels, describe
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import metric_name

_MOST_LIVE = 32
_OUTCOME = ("status", "solved", "steps", "best_step", "cause", "parameters", "state_size")


class SweepUploads(Uploads):
    results: SweepResults

    def __init__(self, results: SweepResults, orders: Orders, mode: str) -> None:
        super().__init__(results, orders, mode)
        self.known: dict[str, Settings] = {}
        self.waiting: dict[str, Settings] = {}
        self.labels = Labels([])
        self.followed: set[str] = set()
        """The unfinished runs that are open, or being opened."""
        self.live: dict[str, tuple[wandb.Run, int]] = {}
        """Each open run, and how many rows of its history it has."""

    def follow(self) -> None:
        """Publish the runs that have ended and, online, the curves of those that have not."""
        self._discover()
        for run_id, settings in list(self.waiting.items()):
            files = self.folder.run(run_id)
            with suppress(MinrankError):
                if result := files.read_result_alone():
                    self._publish(result)
                    del self.waiting[run_id]
                elif (self.mode, self.purpose) == ("online", "follow") and files.history.exists():
                    self._follow_curves(run_id, settings, files.read_history())

    def _follow_curves(self, run_id: str, settings: Settings, history: History) -> None:
        if run_id in self.live:
            self._log_history(run_id, settings, history)
        elif run_id not in self.followed and len(self.followed) < _MOST_LIVE:
            self.followed.add(run_id)
            self._start(run_id, lambda: self._log_history(run_id, settings, history))

    def _discover(self) -> None:
        """A search adds runs as it goes."""
        count = len(self.known)
        for run_id in set(self.folder.run_ids()) - self.known.keys():
            with suppress(MinrankError):
                self.known[run_id] = self.waiting[run_id] = (
                    self.folder.run(run_id).read_settings().flat
                )
        if len(self.known) > count:
            self.labels = Labels(list(self.known.values()))

    def finish(self) -> None:
        for run_id in self.followed:
            self._start(run_id, partial(self._abandon, run_id))
        sweep, key = self.results.read(), f"sweep-{self.manifest['id']}"
        digest = digest_of([sweep.rows(), [verdict.sentence for verdict in sweep.verdicts]])
        several = sweep.runs and len(sweep.runs) + len(sweep.pending) > 1
        if several and self._is_wanted(key) and self._published(key) != digest:
            # The summary's tables are artifacts, and a fault in those can crash the whole client.
            self._drain(0)
            self._start(key, partial(self._publish_summary, sweep, key, digest))

    def _abandon(self, run_id: str) -> None:
        if run_id in self.live:
            self.live.pop(run_id)[0].finish(exit_code=1)

    def _publish(self, result: Run) -> None:
        digest = digest_of([result.status, result.cause, result.steps, result.metrics])
        # An agent may propose what has been trained before, and still waits for its metric.
        is_new = self._published(result.run_id) != digest or result.run_id in self.trials
        if self._is_wanted(result.run_id) and is_new:
            self._start(result.run_id, partial(self._log_result, result, result.history(), digest))
            self.followed.discard(result.run_id)

    def _log_result(self, result: Run, history: History, digest: str) -> None:
        run = self._log_history(result.run_id, result.settings, history)
        del self.live[result.run_id]
        run.config.update(
            {
                "versions": result.versions,
                "commit": result.commit,
                "built": for_sharing(result.built),
            }
        )
        # The last row of the history need not be the step, or the data, that was judged.
        outcome = {key: getattr(result, key) for key in _OUTCOME}
        outcome["cause"] = result.cause and without_folders(result.cause, result.settings)
        run.summary.update(result.metrics | outcome)
        if result.run_id in self.trials and result.status == "ok":
            # Whichever metric the agent tunes by, it must not see the test set.
            run.log({"objective": result.objective})
            judged = {f"held_out_{name}": value for name, value in result.metrics.items()}
            run.summary.update(result.choosing_metrics | (judged if result.validation else {}))
        self._close(run, digest, exit_code=int(result.status != "ok"))

    def _log_history(self, run_id: str, settings: Settings, history: History) -> wandb.Run:
        if run_id in self.live:
            run, logged = self.live[run_id]
        else:
            name = f"{settings['model']}/{settings['task']} {self.labels.name(settings)}"
            run, logged = self._open(run_id, name, "train", settings | {"run_id": run_id}), 0
        for row in history[logged:]:
            run.log(
                {k: v for k, v in row.items() if k != "step"}, step=int(row["step"]), commit=True
            )
        self.live[run_id] = run, len(history)
        return run

    def _publish_summary(self, sweep: Sweep, key: str, digest: str) -> None:
        config = shared_settings(sweep) | {"swept": self.labels.swept}
        run = self._open(key, f"{self.manifest['name']} summary", "summary", config)
        logged: dict[str, Any] = {"results": table_of(sweep.rows())}
        if ranks := [row for verdict in sweep.verdicts for row in _rank_rows(verdict)]:
            logged["ranks"] = table_of(ranks)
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
        summary: dict[str, Any] = {}
        for verdict in sweep.verdicts:
            suffix = f" ({describe(verdict.settings)})" if verdict.settings else ""
            summary[f"verdict{suffix}"] = verdict.sentence
            summary[f"smallest_solving_rank{suffix}"] = verdict.smallest_solving_rank
            if verdict.plausible_ranks:
                low, high = verdict.plausible_ranks
                summary[f"plausible_rank_low{suffix}"] = low
                summary[f"plausible_rank_high{suffix}"] = high
        run.summary.update(with_sortable_keys(summary))
        self._close(run, digest, exit_code=0)


def _rank_rows(verdict: Verdict) -> list[dict[str, Any]]:
    """Return each rank's result, with the interval and the target that it rests on."""
    shared = {
        "setting": describe(verdict.settings),
        "key": verdict.size_key,
        "metric": verdict.metric,
    }
    return [shared | asdict(row) | {"target": verdict.target} for row in verdict.ranks]
