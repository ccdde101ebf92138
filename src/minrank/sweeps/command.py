"""minrank train [-m] [key=value ...]

Train one run, or with -m every combination of the listed values, and report the smallest rank
that solves the task.

examples:
  minrank train -m model=softmax task=teacher rank=1,2,4,8
  minrank train -m task=file task.path=data.npz rank=1,2,3,4,6,8 seed=0,1,2
  minrank train --config-path OUT/runs/ID --config-name config

flags (Hydra's; --hydra-help lists them all):
  -m, --multirun         sweep: rank=1,2,4 or 'seed=range(8)'
  -cd, --config-dir DIR  also take config groups, and import modules, from DIR
  -cp, --config-path DIR start from DIR/config.yaml, or the file that -cn, --config-name gives
  -c, --cfg job          print the config, and train nothing; --resolve fills in each ${...}
  -i, --info             print how the config was composed, and the installed plugins
"""

import shutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from minrank.config.application import Application
from minrank.config.hosting import Work
from minrank.errors import MinrankError
from minrank.limits import importing_libraries
from minrank.render import vega
from minrank.store.out import OutFolder
from minrank.tracking.publisher import head_start, is_under_agent, joining_agent


def main(arguments: Sequence[str]) -> int:
    application = _Train("train", __doc__, arguments)
    if application.only_shows:
        return application.show()
    with application.composed() as points, head_start(points, "sweep"):
        if is_under_agent():
            application.check_agents_trial()
        vega.prefetch()
        with importing_libraries():
            from minrank.sweeps.grid import run_grid

        return 0 if run_grid(points, print, application).succeeded else 1


class _Train(Application):
    joins_agent = False

    def check_agents_trial(self) -> None:
        if len(self.jobs) > 1 or self.is_tuning:
            print(
                "A trial of `wandb agent` is one run, so the runs of this sweep do not join it.",
                file=sys.stderr,
            )
        elif self.jobs[0].point.get("logger._target_") != "minrank.WandbLogger":
            raise MinrankError(
                "WANDB_SWEEP_ID is set, and `wandb agent` would get no metric. Use logger=wandb."
            )
        else:
            self.joins_agent = True

    def run(self, work: Work) -> None:
        from minrank.config.complete import complete  # It imports torch.

        self._bring_starting_runs(work)
        trial = complete(work.points[0], {}).run_id if self.joins_agent else None
        with joining_agent(trial) if trial else nullcontext():
            super().run(work)

    def _bring_starting_runs(self, work: Work) -> None:
        """A stored run that began from another's model can be repeated only beside that one."""
        if not self.flags.config_path:
            return
        stored = OutFolder(Path(self.flags.config_path).expanduser().resolve().parent.parent)
        for run_id in {point.get("trainer.start_from") for point in work.points} - {None}:
            source, copy = stored.run(str(run_id)), OutFolder(work.folder).run(str(run_id))
            if source.result.exists() and not copy.result.exists():
                shutil.copytree(source.path, copy.path, dirs_exist_ok=True)
