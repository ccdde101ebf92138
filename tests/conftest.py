import os

import pytest
from local_slurm import start_cluster
from wandb_server import Server

from minrank.cli.main import main

# Files with few and long tests. Started last, each would keep one worker busy while the rest idle.
SLOW_FILES = {
    "test_dashboard_answers.py",
    "test_dashboard_live.py",
    "test_dashboard_reading.py",
    "test_exports.py",
    "test_files.py",
    "test_find.py",
    "test_hydra_plugins.py",
    "test_install.py",
    "test_own_code.py",
    "test_reproduce.py",
    "test_resume.py",
    "test_shrink.py",
    "test_slurm.py",
    "test_slurm_devices.py",
    "test_slurm_sites.py",
    "test_wandb.py",
    "test_wandb_faults.py",
}


def pytest_configure():
    """Workers share the cores, and torch's idle threads would otherwise spin on them."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the developer's W&B login, settings and caches out of the tests."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_CONFIG_DIR", str(home / "config"))
        patch.setenv("WANDB_CACHE_DIR", str(home / "wandb"))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("NETRC", str(home / "netrc"))
        yield


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its exit code, its output and its errors."""

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def cluster():
    """A real one-node Slurm whose arrays hold two tasks at most."""
    yield from start_cluster("MaxArraySize=2")


@pytest.fixture
def server(monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    yield server
    server.stop()


@pytest.fixture
def log_in(monkeypatch):
    return lambda: monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
