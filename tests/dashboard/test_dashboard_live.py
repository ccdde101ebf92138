"""Work as it runs, in Chromium. No test reloads its page."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import start
from local_slurm import queue, slurm, start_cluster
from playwright.sync_api import expect
from shell import run_as_printed

ENDLESS = ["train", "-m", "rank=1,2", "logger=csv", "trainer.early_stop=false"]
ENDLESS += ["trainer.checkpoint_seconds=0.5", "trainer.max_steps=1000000"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The cluster starts first, so that the dashboard's server can ask it."""
    for _ in start_cluster(""):
        yield tmp_path_factory.mktemp("results")


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def test_a_sweep_appears_runs_is_killed_and_resumes(page, root):
    process = start(*ENDLESS, f"out={root / 'a b'}")
    state = page.locator("#status .state")
    try:
        expect(page.locator("#entries tr", has_text="a b")).to_contain_text("running")
        page.get_by_role("link", name="a b").click()
        expect(page.locator("main")).to_contain_text("model=softmax task=teacher · 2 runs")
        expect(page.locator("#status")).to_contain_text(re.compile(r"About \d+ \w+ left"))
        expect(page.get_by_role("switch")).to_have_text(["rank=1 seed=0", "rank=2 seed=0"])

        page.get_by_label("Filter runs").fill("rank=2")
        expect(page.locator("#runs .status")).to_have_text(["running"])
        page.locator("#runs input").check()
        page.get_by_text("Settings and versions").click()
        page.get_by_label("Filter runs").focus()
        for changing in ("#status", "#runs tbody"):
            expect(page.locator(changing)).not_to_have_text(page.locator(changing).text_content())
        expect(page.get_by_label("Filter runs")).to_have_value("rank=2")
        expect(page.get_by_label("Filter runs")).to_be_focused()
        expect(page.locator("#runs input")).to_be_checked()
        expect(page.locator("#settings").get_by_text("task.true_rank")).to_be_visible()

        page.locator("#runs a").click()
        expect(page.locator(".verdict")).to_contain_text("rank=2 seed=0: running after")
        expect(page.locator(".chart").first).to_contain_text("held-out loss")
        page.go_back()
    finally:
        kill(process)
    expect(state).to_have_text("killed")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    steps = page.locator("#runs td:nth-child(8)")
    reached = int(steps.text_content())
    process = subprocess.Popen(
        page.locator("#resume").text_content(),
        shell=True,
        cwd="/",
        env=os.environ | {"PATH": path},
        start_new_session=True,
    )
    try:
        expect(state).to_have_text("running")
        expect(steps).not_to_have_text(str(reached))
        assert int(steps.text_content()) > reached > 0
    finally:
        kill(process)


def seen_away_from_the_cluster(browser, root):
    """Return the state, the answer and the command on a machine that has no squeue."""
    server = start("dashboard", root, "port=0", env=os.environ | {"PATH": ""})
    try:
        page = browser.new_page()
        page.goto(re.search(r"http://\S+", server.stdout.readline())[0])
        expect(page.locator("#entries tr", has_text="submitted")).to_contain_text("0 of 2")
        page.get_by_role("link", name="submitted").click()
        return [page.locator(part).inner_text() for part in ("#status .state", "#runs", ".next")]
    finally:
        kill(server)


def test_a_submitted_sweep_is_queued_then_running_then_finished(browser, page, root, address, cli):
    held = ["wait=false", "mem_gb=2", "additional_parameters={hold:true}"]
    arguments = [*ENDLESS[:-1], "trainer.max_steps=6000", "hydra/launcher=slurm"]
    arguments += [f"out={root / 'submitted'}", *(f"hydra.launcher.{key}" for key in held)]
    assert cli(*arguments)[0] == 0
    page.goto(f"{address}results?in=submitted")
    state = page.locator("#status .state")
    expect(state).to_have_text("queued")
    expect(page.locator("#resume")).to_have_count(0)
    away, runs, step = seen_away_from_the_cluster(browser, root)
    assert (away, runs.count("whose state is unknown here")) == ("unfinished", 2)
    assert step.startswith("Once its SLURM jobs have ended")
    slurm("scancel", queue()[0])
    expect(state).to_have_text("killed")
    expect(page.locator("#runs")).to_contain_text("is CANCELLED")
    assert run_as_printed(page.locator("#resume").text_content()) == 0
    expect(state).to_have_text("queued")
    slurm("scontrol", "release", queue()[0])
    expect(state).to_have_text("running")
    expect(state).to_have_text("finished", timeout=300_000)
    expect(page.locator(".verdict")).to_contain_text("no rank tried solves")
