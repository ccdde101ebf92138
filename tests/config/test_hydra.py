"""`train` and `find` behave as Hydra's manual says."""

import argparse
import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import yaml
from helpers import HEADER, QUICK, ROOT, attention_data, experiment, rows, summary, sweep
from omegaconf import OmegaConf

import minrank
from minrank.config.application import Application
from minrank.config.compose import compose_points
from minrank.config.loader import ConfigLoader
from minrank.config.run_settings import RunSettings

RECORDING = "+hydra.callbacks.mine={_target_:hydra_habits.Recording,file:events}"
RECIPES = ROOT / "docs/examples/recipes"

COMMAND_LINES = [
    "",
    "rank=2 rank=3",
    "model=kernel model=block",
    "model=kernel model.features=elu task=retrieval",
    "model.heads=2 model=block",
    "model=hybrid model.mixers=[softmax,kernel]",
    "task=file \"task.path='a b,c.npz'\"",
    "task=min_ip bits=6 seq_len=3",
    "trainer=cpu trainer.max_steps=7",
    "trainer/callbacks=early_stopping trainer.callbacks.early_stopping.patience=9",
    "trainer/callbacks=[early_stopping,model_checkpoint]",
    "+trainer.callbacks.mine._target_=a.B",
    "optimizer={lr:0.1}",
    "optimizer.lr=1e-3 optimizer={lr:0.1,eps:0.5}",
    "optimizer.betas.0=0.5",
    "+optimizer.amsgrad=true",
    "~optimizer.eps",
    "~optimizer.eps=1e-8",
    "~logger",
    "logger.tags=[a,b] logger.project=ranks",
    "+experiment=retrieval_elu rank=7",
    "+experiment=retrieval_elu task=witness",
    "+experiment=[linear,threshold]",
    "+experiment=teachers model=linear_qk --resolve",
    "task.true_rank=${rank} rank=6 --resolve",
    "out=${hydra:runtime.cwd}/a --resolve",
    "out=outputs/${now:%Y} --resolve",
    "task.dim=${hydra:job.config_name} --resolve",
    "rank=int(3.5) +size=3",
    "+model@second=kernel",
    "hydra/launcher=joblib hydra.launcher.n_jobs=2 hydra.run.dir=a",
    "model=kernel --package model",
    f"--config-dir {RECIPES} task=fresh model=halving trainer/callbacks=weight_norm",
    f"--config-path {ROOT / 'conf'} --config-name config.yaml rank=2",
]


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_cfg_agrees_with_a_plain_hydra_program(cli, capsys, monkeypatch, line):
    arguments = [*shlex.split(line), "--cfg", "job"]
    monkeypatch.setattr(sys, "argv", ["plain.py", *arguments])
    hydra.main(str(ROOT / "conf"), "config", version_base="1.3")(lambda config: None)()
    expected = capsys.readouterr().out
    assert expected
    assert cli("train", *arguments) == (0, expected, "")


def points(*arguments):
    with Application("train", "", arguments).composed() as found:
        return found


@pytest.mark.parametrize("seed", range(6))
def test_values_laid_over_a_config_are_those_that_hydra_composes(seed):
    pool = ["rank=2", "model=kernel", "model.heads=2", "model={heads:3}", "optimizer.eps=0.1"]
    pool += ["optimizer={eps:0.2}", "optimizer.betas.1=0.5", "optimizer.betas=[0.1,0.2]"]
    pool += ["task.true_rank=${rank}", "task.seed=${model.heads}", "~task.noise", "seq_len=null"]
    pool += ["+experiment=linear", "trainer=cpu", "optimizer=adamw", "model.conv=${task.dim}"]
    lines = [str(line) for line in np.random.default_rng(seed).permutation(pool)[:7]]
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        config = hydra.compose("config", [*lines, "hydra.mode=RUN"])
    expected = yaml.safe_load(OmegaConf.to_yaml(config, resolve=True))
    (point,) = points(*lines, "hydra.mode=RUN")
    for group in ("model", "task", "optimizer", "trainer"):
        own = {k.partition(".")[2]: v for k, v in point.items() if k.startswith(f"{group}.")}
        assert own == expected[group]


def test_a_sweep_composes_once_for_each_combination_of_groups(monkeypatch):
    calls, compose = [], ConfigLoader.compose
    monkeypatch.setattr(
        ConfigLoader, "compose", lambda *a, **k: calls.append(a) or compose(*a, **k)
    )
    found = points("-m", "model=softmax,kernel", "seed=range(50)", "task.true_rank=${rank}")
    assert (len(found), len(calls)) == (100, 2)


def test_hydras_grammar_and_resolvers():
    found = points("-m", "seed=range(400)", "out=outputs/${now:%H-%M-%S-%f}")
    assert len({point["out"] for point in found}) == 1
    found = points("-m", "optimizer=glob(*)")
    assert [point["optimizer"] for point in found] == ["adam", "adamw", "sgd"]
    assert points("optimizer={lr:0.1}")[0]["optimizer.lr"] == 0.1
    assert points("optimizer.betas.0=0.5")[0]["optimizer.betas"] == [0.5, 0.999]
    assert "optimizer.eps" not in points("~optimizer.eps")[0]
    assert points("out=${hydra:runtime.cwd}/a")[0]["out"] == str(Path("a").absolute())
    numbered = points("-m", "rank=1,2,3", "seed=${hydra:job.num}")
    assert [point["seed"] for point in numbered] == [0, 1, 2]
    assert points("+size=6", "rank=${size}", "task.dim=${size}")[0]["task.dim"] == 6


def test_only_an_experiment_needs_its_plus():
    (point,) = points("+experiment=retrieval_elu", "+model=kernel", "+rank=3", "hydra.mode=RUN")
    assert (point["task"], point["rank"]) == ("retrieval", 3)
    assert points("optimizer.amsgrad=true", "~seq_len")[0]["optimizer.amsgrad"] is True
    several = points("-m", "+experiment=linear,threshold")
    assert len(several) == 4 + 40


def test_info(cli):
    code, out, _ = cli("train", "--info", "defaults-tree", "model=kernel")
    assert (code, "model: kernel" in out, "hydra/launcher: stacked" in out) == (0, True, True)
    assert "GridSweeper" in cli("find", "--info", "plugins")[1]
    assert "--config-name" in cli("train", "--hydra-help")[1]
    assert not list(Path().iterdir())


def test_an_experiment_chooses_its_launcher(cli):
    chosen = experiment(HEADER + "defaults:\n  - override /hydra/launcher: slurm\n")
    code, out, _ = cli("train", *chosen, "hydra.launcher.dry_run=true")
    assert (code, "1 job array would be submitted" in out) == (0, True)
    assert points(*chosen, "hydra/launcher=stacked")[0]["hydra/launcher"] == "stacked"


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{HEADER}rank: 7\n",
        f"---\n{HEADER}rank: 7\n",
        f"# A title, with an é\n\n{HEADER}rank: 7",
        f"{HEADER}rank: 7\n".replace("\n", "\r\n"),
        f"{HEADER}---\nrank: 7\n...\n",
    ],
)
def test_an_experiment_is_read_as_people_save_it(text):
    assert points(*experiment(text))[0]["rank"] == 7


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (f"{HEADER}# é\nrank: 7\n".encode("cp1252"), "short.yaml is not UTF-8"),
        (f"{HEADER}rank: 7\n".encode("utf-16"), "short.yaml is not UTF-8"),
        (f"{HEADER}rank: 7\n".encode("utf-16-le"), "short.yaml is not UTF-8"),
        ("rank: 7\n", "Start it with the line: # @package _global_"),
        (f"{HEADER}trainer:\n\tmax_steps: 7\n", "short.yaml, line 3"),
        (f"{HEADER}rank: 7\nrank: 8\n", "duplicate key rank"),
        (f"{HEADER}rank: [7\n", "short.yaml, line"),
        (f"{HEADER}- rank\n", "not a mapping"),
        (f"{HEADER}7\n", "not a mapping"),
        (f"{HEADER}rank: ${{\n", "short.yaml"),
        (f"{HEADER}rnak: 7\n", "Did you mean rank?"),
        (f"{HEADER}trainer:\n  precison: 16\n", "Did you mean trainer.precision?"),
        (f"{HEADER}trainer:\n", "`trainer:` is empty"),
        ("", "lacks its header"),
        (f"{HEADER}model: kernel\n", "- override /model: kernel"),
        (f"{HEADER}defaults:\n  - /model: kernel\n", "override"),
        (f"{HEADER}defaults:\n  - override /model: kernal\n", "Did you mean kernel?"),
        (f"{HEADER}defaults: kernel\n", "defaults"),
        (f"{HEADER}hydra:\n  swep:\n    dir: a\n", "swep"),
        (f"{HEADER}hydra:\n  launcher:\n    partition: a\n", "not read by hydra/launcher=stacked"),
        (f"{HEADER}hydra:\n  job:\n    env_copy: [ABSENT_NAME]\n", "ABSENT_NAME"),
    ],
)
def test_a_file_that_cannot_be_honoured_gets_one_line(cli, contents, cause):
    code, out, err = cli("train", *experiment(contents))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert [path.name for path in Path().iterdir()] == ["c"]


def test_experiments_in_one_sweep_share_hydras_own_keys(cli):
    folder = experiment(f"{HEADER}hydra:\n  sweep:\n    dir: mine\n")[:2]
    code, _, err = cli("train", "-m", *folder, "+experiment=linear,short")
    assert (code, "differ in hydra.sweep.dir" in err) == (2, True)


def test_a_yml_file_is_to_be_renamed(cli):
    code, _, err = cli("train", *experiment(f"{HEADER}rank: 7\n", "short.yml"))
    assert (code, "short.yml to short.yaml" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("experiment=linear", "+experiment=linear"),
        ("-m experiment=linear,threshold", "+experiment="),
        ("+experiment=linear +experiment=threshold", "experiment"),
        ("-m rank=range(1,5,0)", "range(1,5,0)"),
        ("-m optimizer.lr=range(0.1,0.5,0)", "range(0.1,0.5,0)"),
        ("-m rank=rnage(3)", "Unknown function"),
        ("hydra/launcher=ray", "pip install hydra-ray-launcher"),
        ("-m hydra/sweeper=ax", "pip install hydra-ax-sweeper"),
        ("hydra.launcher._target_=hydra_plugins.absent.Launcher", "no installed plugin"),
        ("-m hydra/launcher=joblib hydra.launcher.njobs=2", "Did you mean hydra.launcher.n_jobs?"),
        ("-m hydra/launcher=basic,stacked", "single value"),
        ("-m hydra.job.chdir=true", "hydra/launcher=basic"),
        ("-m rank=1,2 +hydra.job.env_set.A=${rank}", "differs between jobs"),
        ("-m hydra/sweeper=optuna hydra.sweeper.direction=maximize", "direction=minimize"),
        ("-m hydra/sweeper=optuna task=mqar", "direction=maximize"),
        ("-m hydra/sweeper=optuna optimizer.rl=interval(0.1,1)", "Did you mean optimizer.lr?"),
        ("hydra.run.folder=a", "hydra.run.folder"),
        ("trainer/callback=early_stopping", "trainer/callback"),
        ("~model", "no model"),
        ("~seed", "seed is needed"),
        ("~absent", "absent"),
        ("+size=3", "Unknown key size"),
        ("rnak=3 --cfg job", "Did you mean rank?"),
        ("--resolve", "Add --cfg job"),
        ("--config-path absent", "absent/config.yaml"),
        ("--config-name absent", "absent"),
        ("--experimental-rerun a.pickle", "can run code"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(cli, arguments, cause):
    code, out, err = cli("train", *arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert not list(Path().iterdir())


def test_help_and_a_mistyped_key_do_not_wait_for_torch():
    program = """
import sys
from minrank.cli.main import main
codes = [main(["train", "--help"]), main(["train", "--cfg", "job"])]
codes += [main(["train", key]) for key in ("trainer.precison=16", "model.haeds=2")]
assert codes == [0, 0, 2, 2] and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean trainer.precision?" in done.stderr


def read(file):
    return yaml.safe_load(Path(file).read_text())


def test_the_run_folder_holds_the_results_unless_out_is_given(cli):
    handlers = list(logging.getLogger().handlers)
    assert cli("train", *QUICK, "+name=2", "hydra.run.dir=runs/rank${name}")[0] == 0
    assert read("runs/rank2/.hydra/overrides.yaml") == [*QUICK, "+name=2"]
    assert len(rows("runs/rank2")) == 1
    assert cli("train", *QUICK, "hydra.run.dir=logs", "out=out", "hydra.job.chdir=true")[0] == 0
    assert (len(rows()), read("logs/.hydra/config.yaml")["out"]) == (1, "out")
    assert sorted(path.name for path in Path().iterdir()) == ["logs", "out", "runs"]
    assert logging.getLogger().handlers == handlers


def test_a_sweep_folder_from_a_file_gets_a_folder_for_each_job(cli):
    chosen = experiment(f"{HEADER}hydra:\n  sweep:\n    dir: mine\n    subdir: r${{rank}}\n")
    assert cli("train", "-m", *chosen, *QUICK, "rank=1,2")[0] == 0
    assert [read(f"mine/r{rank}/.hydra/config.yaml")["rank"] for rank in (1, 2)] == [1, 2]
    assert read("mine/multirun.yaml")["hydra"]["launcher"]["_target_"] == "minrank.Stacked"
    assert len(rows("mine")) == 2
    with pytest.raises(minrank.MinrankError, match="Set out=FOLDER"):
        compose_points(chosen[2:], True, [Path("c")])


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_env_set_holds_while_a_job_is_checked_and_trained(cli, flags):
    task = ["task._target_=hydra_habits.ReadsEnvironment", f"task.seed={len(flags)}"]
    assert cli("train", *flags, *task, *QUICK, "+hydra.job.env_set.DATA_HOME=here")[0] == 0
    assert "DATA_HOME" not in os.environ


def events():
    return [json.loads(line) for line in Path("events").read_text().splitlines()]


def test_hydras_callbacks_see_a_run_and_its_objective(cli):
    assert cli("train", *QUICK, "out=out", RECORDING)[0] == 0
    objective = float(rows()[0]["relative_excess_risk"])
    assert events() == [
        ["run_start"],
        ["job_start", 4],
        ["job_end", 4, objective],
        ["run_end", True],
    ]


@pytest.mark.parametrize("launcher", ["stacked", "basic"])
def test_hydras_callbacks_see_each_job_of_a_sweep(cli, launcher):
    arguments = ["-m", "rank=1,2", f"hydra/launcher={launcher}", "out=out", RECORDING]
    assert cli("train", *arguments, *QUICK)[0] == 0
    first, *jobs, last = events()
    assert (first, last) == (["multirun_start"], ["multirun_end", True])
    ends = [["job_end", int(row["rank"]), float(row["relative_excess_risk"])] for row in rows()]
    assert sorted(jobs) == [*ends, ["job_start", 1], ["job_start", 2]]


def test_batches_of_a_sweep_may_hold_keys_that_others_read(cli):
    arguments = [
        "-m",
        "model=softmax,kernel",
        "model.features=elu",
        "hydra.sweeper.max_batch_size=1",
    ]
    code, _, err = cli("train", *arguments, *QUICK, "out=out")
    assert (code, "Training 1 run" in err, len(rows())) == (0, True, 2)


def test_find_is_a_hydra_job_too(cli):
    arguments = ["task.true_rank=1", "task.dim=4", "logger=csv", "hydra.run.dir=out"]
    assert cli("find", *arguments)[0] == 0
    assert summary()["smallest_solving_rank"] == 1
    assert read("out/.hydra/hydra.yaml")["hydra"]["job"]["name"] == "find"
    assert "chooses its own runs" in cli("find", "-m", "hydra/sweeper=optuna")[2]


def assert_repeats(cli, run, folder):
    out = f"again-{len(list(Path().iterdir()))}"
    stored = ["--config-path", folder, "--config-name", "config"]
    assert cli("train", *stored, "logger=csv", f"out={out}")[0] == 0
    (again,) = [own for own in minrank.load_sweep(out).runs if own.run_id == run.run_id]
    assert again.loss == pytest.approx(run.loss, rel=1e-3)


def test_a_run_is_repeated_from_either_stored_config(cli):
    arguments = ["model=kernel", "optimizer=adamw", "trainer/callbacks=lr_monitor", "rank=3"]
    assert cli("train", *arguments, "task.true_rank=${rank}", *QUICK, "out=out")[0] == 0
    (run,) = minrank.load_sweep("out").runs
    assert_repeats(cli, run, run.folder)
    assert_repeats(cli, run, "out/.hydra")
    (changed,) = points("--config-path", str(run.folder), "seed=5")
    assert (changed["seed"], changed["model"], changed["rank"]) == (5, "kernel", 3)


def test_a_run_that_began_from_another_is_repeated(cli):
    (larger,) = sweep(steps=10, rank=3).runs
    smaller = sweep(steps=10, rank=2, settings={"trainer.start_from": larger.run_id}).runs[0]
    assert smaller.rank == 2
    assert_repeats(cli, smaller, smaller.folder)


def test_a_released_run_is_repeated_unless_its_data_have_changed(cli):
    shutil.copytree(ROOT / "tests/stored/1", "old")
    stored = ["--config-path", "old/sweep/runs/95f38a4ce9a00dd9", "logger=csv", "out=out"]
    assert cli("train", *stored, "task.path=old/data.npz")[0] == 0
    # Only the scales of Y's columns, which that release lacked, set the two runs apart.
    settings = dict(minrank.load_sweep("out").runs[0].settings)
    assert settings.pop("task.revision") == "column_scales"
    assert RunSettings.from_flat(settings).run_id == "95f38a4ce9a00dd9"
    np.savez("other.npz", **dict(zip("XY", attention_data(2, size=40), strict=True)))
    code, _, err = cli("train", *stored, "task.path=other.npz")
    assert (code, "not the data that the stored run had" in err) == (2, True)


def test_a_primary_config_of_ones_own(cli):
    Path("mine").mkdir()
    Path("mine/main.yaml").write_text("defaults:\n  - config\n  - _self_\nrank: 3\n")
    assert cli("train", "-cp", "mine", "-cn", "main", *QUICK, "out=out")[0] == 0
    assert rows()[0]["rank"] == "3"


def test_python_takes_the_callbacks_group_and_keys_inside_values():
    settings = {"trainer/callbacks": "early_stopping", "optimizer.betas.0": 0.5}
    settings["trainer.callbacks.early_stopping.patience"] = 9
    (run,) = sweep(steps=1, rank=1, settings=settings).runs
    assert run.settings["trainer.callbacks"]["early_stopping"]["patience"] == 9
    assert run.settings["optimizer.betas"] == [0.5, 0.999]


def test_recipe_your_own_callback(cli):
    assert cli("train", "-cd", RECIPES, "trainer/callbacks=weight_norm", *QUICK, "out=out")[0] == 0
    (run,) = minrank.load_sweep("out").runs
    squares = sum(weight.square().sum() for weight in minrank.load_model(run).parameters())
    assert run.history()[-1]["weight_norm"] == pytest.approx(squares.sqrt().item())


def test_a_folder_named_like_a_key_is_no_config_group(cli):
    for name in ("out", "seed"):
        Path(name).mkdir()
    assert cli("train", "--config-dir", ".", *QUICK, "seed=3", "out=out")[0] == 0
    assert [row["seed"] for row in rows()] == ["3"]


@pytest.mark.parametrize("flags", ["--cfg job", "--hydra-help", "-sc query=bash"])
def test_flags_parse_where_argparse_checks_each_help(cli, monkeypatch, flags):
    """Python 3.14 does. An earlier one is given the same check."""
    container = argparse._ActionsContainer
    if not hasattr(container, "_check_help"):
        add = container.add_argument

        def check(self, action):
            if action.help and not isinstance(action.help, str):
                raise ValueError("badly formed help string")

        def add_and_check(self, *names, **options):
            self._check_help(action := add(self, *names, **options))
            return action

        monkeypatch.setattr(container, "_check_help", check, raising=False)
        monkeypatch.setattr(container, "add_argument", add_and_check)
    monkeypatch.setenv("COMP_LINE", "minrank mod")
    code, out, _ = cli("train", *flags.split())
    assert (code, "model" in out or "--multirun" in out) == (0, True)
