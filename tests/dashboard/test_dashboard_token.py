"""Only the holder of the token gets anything from the dashboard."""

import re
import shutil
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from dashboard_client import TOKEN
from helpers import STORED, start

from minrank.dashboard.app import make_app

PAGES = ["/", "/results?in=proof", "/report?in=proof", "/export/error_floors.csv?in=proof"]
PAGES += ["/vega.js", "/static/dashboard.js", "/compare?in=proof", "/run?in=proof&run=a", "/absent"]


@pytest.fixture
def app():
    shutil.copytree(STORED / "2/certificate", "res/proof")
    Path("res/proof/report.html").write_text("Proved: a report")
    return make_app(Path("res"), TOKEN)


@pytest.mark.quick
def test_every_route_refuses_a_missing_or_wrong_token(app):
    assert len(list(app.url_map.iter_rules())) == 6, "add the new route to PAGES"
    client = app.test_client()
    client.set_cookie("minrank-80", "é")
    for page in PAGES:
        for wrong in ("", "token=", "token=open", "token=%FF"):
            response = client.get(f"{page}{'&' if '?' in page else '?'}{wrong}")
            assert (response.status_code, response.headers.get("Set-Cookie")) == (401, None), page
            assert "Proved" not in response.text
    assert client.head("/").status_code == client.options("/").status_code == 401


@pytest.mark.quick
def test_a_script_with_no_cookies_gets_its_answer_and_no_page_repeats_the_token(app):
    for page in ("/", "/results", "/report", "/export/error_floors.csv"):
        query = {"in": "proof", "token": TOKEN}
        response = app.test_client(use_cookies=False).get(page, query_string=query)
        assert (response.status_code, response.headers["Referrer-Policy"]) == (200, "no-referrer")
        assert "sesame" not in response.text + str(response.headers)


@pytest.mark.quick
def test_a_browser_trades_the_token_for_a_cookie_of_that_port(app):
    client, home = app.test_client(), "http://localhost:8123"
    query = [("in", "proof"), ("token", TOKEN), ("tick", "a"), ("tick", "b")]
    response = client.get(
        "/results", base_url=home, query_string=query, headers={"Sec-Fetch-Mode": "navigate"}
    )
    assert response.location == f"{home}/results?in=proof&tick=a&tick=b"
    cookie = client.get_cookie("minrank-8123")
    assert (cookie.http_only, cookie.same_site) == (True, "Lax")
    assert client.get(response.location).status_code == 200
    assert client.get("http://localhost:8124/").status_code == 401
    restarted = make_app(Path("res"), "another").test_client()
    restarted.set_cookie(cookie.key, cookie.value)
    assert restarted.get(home).status_code == 401


@pytest.mark.parametrize("chosen", ["", "a b&c"])
def test_the_printed_address_opens_it_and_nothing_logs_the_token(app, monkeypatch, chosen):
    monkeypatch.setenv("MINRANK_TOKEN", chosen)
    process, get = start("dashboard", "res", "port=0"), build_opener(ProxyHandler({})).open
    try:
        address, token = re.search(r"(http\S+)\?token=(\S+)", process.stdout.readline()).groups()
        assert token == "a+b%26c" if chosen else len(token) >= 32
        assert b"Proved" in get(f"{address}?token={token}").read()
        with pytest.raises(HTTPError, match="401"):
            get(address)
    finally:
        process.terminate()
    assert token not in process.communicate()[0]
