import os
import re
import shutil

import pytest
from helpers import start
from playwright.sync_api import expect, sync_playwright

from minrank.cli.main import main

# Files with few and long tests. Started last, each would keep one worker busy while the rest idle.
SLOW_FILES = {
    "test_dashboard_live.py",
    "test_dashboard_reading.py",
    "test_hydra_plugins.py",
    "test_install.py",
    "test_reproduce.py",
    "test_resume.py",
    "test_shrink.py",
    "test_slurm.py",
    "test_wandb.py",
    "test_wandb_faults.py",
}


def pytest_configure():
    """Workers share the cores, and torch's idle threads would otherwise spin on them."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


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
def address(root):
    """A dashboard over the folder of the module's own `root` fixture."""
    process = start("dashboard", root, "port=0", env=os.environ | {"MINRANK_TOKEN": "secret"})
    yield re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
    process.terminate()
    assert "Traceback" not in process.communicate()[0]


@pytest.fixture(scope="module")
def browser():
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("no Chromium here; on Debian: apt-get install chromium")
    expect.set_options(timeout=45_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser, address):
    page, faults = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on(
        "request", lambda r: r.url.startswith((address, "data:", "file:")) or faults.append(r.url)
    )
    page.goto(f"{address}?token=secret")
    assert page.url == address
    yield page
    page.close()
    assert faults == []
