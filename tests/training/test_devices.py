"""What would happen on GPUs. They are imitated, so none is needed."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny_models as tiny
import torch
from helpers import QUICK, ROOT, assert_same_runs, run_settings, sweep

import minrank
from minrank.errors import MinrankError
from minrank.launch import local, plugin
from minrank.launch.plan import PlannedRun
from minrank.pretrained import loading
from minrank.store.out import OutFolder
from minrank.training import devices
from minrank.training.devices import Gpu

GB = 10**9


@pytest.fixture
def placed(monkeypatch):
    """Of five GPUs, the first is full and the third is broken. Lists what would train where."""
    gpus = [Gpu(0, 10**3), Gpu(1, 8 * GB), Gpu(2, fault="ECC"), Gpu(3, 8 * GB), Gpu(4, 8 * GB)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    for module in (devices, local):
        monkeypatch.setattr(module, "try_gpu", gpus.__getitem__)
    calls = []

    def record(groups, slots, *_):
        indices = [[device.index for device in slot] for slot in slots]
        calls.append(([len(group.specs) for group in groups], indices))

    monkeypatch.setattr(local, "run_in_workers", record)
    return calls


@pytest.mark.quick
@pytest.mark.parametrize(
    ("asked", "groups", "slots"),
    [
        ("trainer.devices=1", [2, 2, 2], [[1], [3], [4]]),
        ("trainer.devices=[3]", [6], [[3]]),
        ("trainer.devices=2", [1] * 6, [[1, 3]]),
        ("trainer.devices=[4,1]", [1] * 6, [[4, 1]]),
    ],
)
def test_the_usable_gpus_train(cli, placed, asked, groups, slots):
    err = cli("train", "-m", "seed=range(6)", asked, *QUICK)[2]
    assert placed == [(groups, slots)]
    if "[" not in asked:
        assert "GPU 0 is left out (it has only 0.0 GB free)" in err
        assert "GPU 2 is left out (ECC)" in err


@pytest.mark.quick
@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("trainer.devices=8", "has 4 GPUs that can take the run"),
        ("trainer.devices=[1,5]", "GPUs are 0 to 4"),
        ("trainer.devices=[1,2]", "has 1 GPU that can take the run"),
        ("trainer.devices=[0]", "On its GPU, model=softmax"),
    ],
)
def test_gpus_that_are_lacking_are_refused(cli, placed, asked, message):
    code, _, err = cli("train", asked, *QUICK)
    assert (code, message in err, placed) == (2, True, []), err


@pytest.mark.quick
def test_a_job_fails_only_the_run_that_its_gpus_cannot_hold(placed):
    specs = [run_settings(f"seed={seed}") for seed in (0, 1)]
    runs = [
        PlannedRun(spec, 1, 0, gpu_bytes=size * GB)
        for spec, size in zip(specs, (25, 1), strict=True)
    ]
    folder = OutFolder(Path("out"))
    minrank.Stacked().train(runs, folder, lambda event: None)
    assert "25.0 GB on its GPU" in folder.run(specs[0].run_id).read_result().cause
    assert placed == [([1], [[1]])]


@pytest.mark.quick
def test_joblibs_workers_keep_to_different_gpus(cli, placed, monkeypatch):
    cli("train", *QUICK, "out=out")
    (run_id,) = (folder := OutFolder(Path("out").absolute())).run_ids()
    planned = SimpleNamespace(spec=SimpleNamespace(run_id=run_id), model_bytes=1, gpu_bytes=GB)
    job = plugin._TrainOne([planned], folder.path, stacked=True)
    for number in (7, 8, 9, 7):
        monkeypatch.setattr(plugin.multiprocessing.current_process(), "name", f"Loky-{number}")
        job(0)
    assert [slots for _, slots in placed[1:]] == [[[3]], [[4]], [[1]], [[3]]]


@pytest.mark.quick
@pytest.mark.parametrize("launcher", ["stacked", "basic"])
def test_training_on_the_cpu_asks_no_gpu_for_its_stream(monkeypatch, launcher):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device("cuda"))
    stream = SimpleNamespace(is_capturing=lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: asked.append(1) or stream)
    settings = {"trainer.accelerator": "cpu", "hydra/launcher": launcher}
    assert [run.status for run in sweep(steps=2, rank=[2], settings=settings).runs] == ["ok"]
    assert not asked
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
    assert asked


@pytest.mark.quick
def test_float64_on_mps_is_refused_at_once(cli, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    code, _, err = cli("train", "trainer.accelerator=mps", "trainer.precision=64", *QUICK)
    assert (code, "MPS has no float64" in err, "Training" in err) == (2, True, False)
    monkeypatch.setattr(loading, "find_device", torch.device)
    with pytest.raises(MinrankError, match="in float64, which MPS lacks"):
        loading.load(tiny.save(tiny.build("llama").double(), "model"), "mps", "auto")


@pytest.mark.quick
def test_mps_out_of_memory_is_one_line():
    with pytest.raises(MinrankError, match="ran out of memory"), loading.naming_memory("model"):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 17.5 GB)")


class Tf32(torch.overrides.TorchFunctionMode):
    """While it is on, products see 10 bits of each mantissa, rounded by chance as kernels differ."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_product = func in (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul)
        if is_product and args[0].dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
            args = args[0] * (1 + 2**-9 * torch.randn_like(args[0])), *args[1:]
        return func(*args, **(kwargs or {}))


def test_an_audit_runs_without_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with Tf32():
            tiny.audit(tiny.save(tiny.build("llama"), "model"), tokens=128)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_compiled_runs_are_the_same_runs():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    with torch.compiler.set_stance(force_backend=backend):
        compiled = sweep("compiled", 10, {"trainer.compile": True}, rank=[2]).runs
    assert graphs
    assert_same_runs(compiled, sweep("plain", 10, rank=[2]).runs)


def test_nothing_mixes_devices():
    script = ROOT / "tests/support/on_pretend_gpu.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
