from pathlib import Path

import numpy as np
import pytest
import unusual
from helpers import QUICK, ROOT, attention_data, rows, summary, sweep
from safetensors.numpy import save_file

import minrank
from minrank.config.catalog import GROUPS, LAUNCHER, choices, override_key, read_choice, section
from minrank.config.compose import compose_points
from minrank.config.schema import locate
from minrank.constructors import parameters
from minrank.launch.plan import plan
from minrank.sweeps.execution import Request

BAD = {
    "rnak=4": "Did you mean rank?",
    "task.true_rnak=4": "Did you mean task.true_rank?",
    "true_rank=4": "Did you mean task.true_rank?",
    "+trainer.max_step=4": "Did you mean trainer.max_steps?",
    "logger.projet=a": "Did you mean logger.project?",
    "model=sofmax": "Did you mean softmax?",
    "task=teachr": "Did you mean teacher?",
    "+experiment=treshold": "Did you mean threshold?",
    "hydra/launcher=slrum": "Did you mean slurm?",
    "rank=0": "greater than or equal to 1",
    "-m rank=2,-1": "rank=-1",
    "rank=2.5": "whole number",
    "rank=true": "true or false",
    "rank=": "whole number",
    "rank=[1,2]": "whole number",
    "seed=-1": "seed=-1",
    "-m rank=1, 2": "Write rank=1,2",
    "-m rank=1,,2": "single commas",
    "rank 4": "key=value",
    "rank=1,2": "Add -m",
    "-m rank=range(3,3)": "no values",
    "-m rank=range(1,10000000000)": "the limit",
    "-m rank=interval(1,4)": "List them",
    "-m logger=csv,wandb": "single value",
    "task.true_rank=20": "larger than task.dim=16",
    "task.noise=nan": "finite",
    "task.spectrum=steep": "'flat', 'decay' or 'linear'",
    "optimizer.lr=-1": "greater than 0",
    "optimizer.betas=[2,2]": "beta",
    "task=teacher bits=8": "bits is not read by task=teacher",
    "task.path=a.npz": "not read by task=teacher",
    "logger=csv logger.project=a": "not read by logger=csv",
    "logger.project=a/b": "W&B",
    "hydra.launcher.partition=a": "not read by hydra/launcher=stacked",
    "task=file": "task.path is needed",
    "task=file task.path=absent.npz": "No such file",
    "task=file task.path=.": "directory",
    "seq_len=10000000": "GB of memory",
    "task.dim=1000000": "GB of memory",
    "rank=10000000000": "GB of memory",
    "model.heads=1000000000": "GB of memory",
    "out=/dev/null/a": "Cannot write",
    "out=": "out is empty",
    "rank=${nothing}": "nothing",
    "--multi": "--help",
}


@pytest.mark.parametrize("arguments", BAD)
def test_bad_input_gets_one_line_and_writes_nothing(cli, arguments):
    code, out, err = cli("train", *arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert BAD[arguments] in err
    assert not list(Path().iterdir())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian", "Did you mean train?"),
        ("report", "one folder"),
        ("report .", "no minrank.json"),
        ("report out=results", "minrank report DIR"),
        ("report . export=pdf,eps", "'pdf', 'svg'"),
        ("predict model=softmax", "Choose among mixer"),
        ("predict model.causal=true", "Did you mean causal?"),
        ("predict experiment=estimation", "+experiment=estimation"),
        ("certify bits=8,16", "whole number"),
        ("find find.seedz=2", "Did you mean find.seeds?"),
    ],
)
def test_bad_commands(cli, arguments, cause):
    code, _, err = cli(*arguments.split())
    assert code == 2
    assert cause in err


def test_a_model_that_cannot_read_the_task_is_refused():
    with pytest.raises(minrank.MinrankError, match="reads vectors, and task=Tokens gives tokens"):
        sweep(model=unusual.Stateful, task=unusual.Tokens, rank=1)


def test_other_peoples_files_are_not_overwritten(cli):
    Path("results.csv").write_text("mine")
    assert cli("train", "out=.", *QUICK)[0] == 2
    assert Path("results.csv").read_text() == "mine"


@pytest.mark.parametrize("out", ["007", "a b,c=é (1)", "true"])
def test_out_is_text(cli, out):
    assert cli("train", f"out={out}", *QUICK)[0] == 0
    assert len(rows(out)) == 1


@pytest.mark.quick
def test_runs_that_differ_in_an_unread_key_merge(cli):
    np.savez("d.npz", **dict(zip("XY", attention_data(2, size=40), strict=True)))
    arguments = ["task=teacher,file", "task.path=d.npz", "seq_len=4,5", "task.true_rank=2"]
    assert cli("train", "-m", *arguments, "out=out", *QUICK)[0] == 0
    assert sorted((r["task"], r["seq_len"]) for r in rows()) == [
        ("file", "6"),
        ("teacher", "4"),
        ("teacher", "5"),
    ]
    assert len(summary()["verdicts"]) == 3
    for command in ("train", "find", "predict"):
        code, _, err = cli(command, "task=file", "task.path=d.npz", "seq_len=4")
        assert (code, "seq_len is not read by task=file" in err) == (2, True)


@pytest.mark.quick
def test_interpolation_follows_each_point():
    points = compose_points(["rank=2,3", "task.true_rank=${rank}"], True, [])
    assert [point["task.true_rank"] for point in points] == [2, 3]


def test_the_command_line_overrides_an_experiments_grid():
    points = compose_points(["+experiment=threshold", "seed=9"], False, [])
    assert [(point["rank"], point["seed"]) for point in points] == [(r, 9) for r in range(1, 9)]


@pytest.mark.parametrize(
    ("group", "name"),
    [(group, name) for group in (*GROUPS, "experiment") for name in choices(group)]
    + [(LAUNCHER, "slurm_cpu"), (LAUNCHER, "slurm_gpu")],
)
def test_every_config_composes_and_passes_the_schema(group, name):
    np.savez("d.npz", **dict(zip("XY", attention_data(2, size=40), strict=True)))
    Path("d.txt").write_text(" ".join(str(n**3) for n in range(5000)))
    save_file(dict(np.load("d.npz")), "d.safetensors")
    one_of_many = ["rank=64", "optimizer.lr=0.001,0.01", "optimizer.weight_decay=0"]
    partners = {
        "task=file": ["task.path=d.npz"],
        "task=text": ["task.path=d.txt", "model=lm"],
        "model=lm": ["task.path=d.txt", "task=text"],
        "model=transformers": ["task.path=d.txt", "task=text"],
        "task=loaders": ["task.path=d.safetensors"],
        "model=sketch": ["task=transcript"],
        **{
            f"experiment={large}": ["task.train_size=200", "task.held_out_size=20", *one_of_many]
            for large in ("zoology", "mad_recall", "mad_copy", "deltaproduct")
        },
    }
    arguments = [f"{override_key(group)}={name}", *partners.get(f"{group}={name}", [])]
    request = Request.of(compose_points(arguments, False, [ROOT / "slurm/presets"]))
    assert plan(request.points, 2**33)


@pytest.mark.quick
@pytest.mark.parametrize("group", ["model", "task", "logger", LAUNCHER])
def test_yaml_files_list_their_classes_defaults(group):
    for name in choices(group):
        values = section(read_choice(group, name), group)
        target = values.pop("_target_")
        assert target.removeprefix("minrank.") in minrank.__all__
        cls = locate(group, target)
        defaults = {k: v for k, (_, v) in parameters(cls).items()}
        if issubclass(cls, minrank.Mixer):
            defaults |= {k: v for k, (_, v) in parameters(minrank.SoftmaxAttention).items()}
        for key in ("signature", "shape", "rank", "seq_len", "bits"):
            defaults.pop(key, None)
        defaults = {k: list(v) if isinstance(v, tuple) else v for k, v in defaults.items()}
        assert {k: v or None for k, v in values.items()} == {
            k: v or None for k, v in defaults.items()
        }


@pytest.mark.quick
def test_help_lists_keys_and_choices(cli):
    code, out, _ = cli("train", "--help")
    assert code == 0
    for expected in (
        "rank=1,2,4,8",
        "model=block|kernel|",
        "task.true_rank=4",
        "hydra.launcher.partition",
    ):
        assert expected in out
