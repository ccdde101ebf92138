import os
import re
import shutil

import pytest
from helpers import start
from playwright.sync_api import expect, sync_playwright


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
