"""The dashboard's routes, behind its token. A request names results by `in`, and a run by `run`."""

import hashlib
import hmac
import math
import threading
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlencode

from flask import Flask, Response, abort, jsonify, redirect, request, url_for
from werkzeug.exceptions import Unauthorized
from werkzeug.utils import secure_filename
from werkzeug.wrappers import Response as AnyResponse

from minrank.dashboard.directory import ResultsDirectory
from minrank.dashboard.lists import Asked, list_entries
from minrank.dashboard.pages import PaceWatcher, Pages, Shown
from minrank.errors import MinrankError, check_among
from minrank.render import vega
from minrank.render.export import FigureFormat, TableFormat, export_figure, export_table
from minrank.render.page import templates
from minrank.render.view import COLUMN_POINTS, Spacing, View, for_paper, for_screen

_TYPES = {
    "pdf": "application/pdf",
    "svg": "image/svg+xml",
    "png": "image/png",
    "csv": "text/csv",
    "tex": "application/x-tex",
}
# Vega compiles expressions, and stored reports hold their scripts inline. Nothing may load from elsewhere.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"
_MOST_ROWS, _WIDEST = 200, 4000

# Altair keeps global state while it builds a chart, and a page asks for several at once.
_drawing = threading.Lock()


def make_app(root: Path, token: str) -> Flask:
    directory, watcher, app = ResultsDirectory(root), PaceWatcher(), Flask(__name__)
    # Otherwise a web page could reach the dashboard by pointing its own name at loopback.
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    _require_token(app, token)

    def shown(page: str) -> Shown:
        pages = Pages(directory, watcher, request.args.getlist("in"), _asked())
        if page == "run":
            return pages.run(request.args["run"])
        if page == "overlay":
            return pages.overlay(request.args.get("metric", "loss"))
        return pages.compare() if page == "compare" else pages.results()

    @app.get("/")
    def index() -> str:
        entries = list_entries(directory.entries(), _asked())
        return _render("index.html", title=directory.root.name, entries=entries)

    @app.get("/<any(results, run, compare, overlay):page>")
    def page(page: str) -> str:
        found = shown(page)
        lasting = {name: alias for alias, name in reversed(found.lasting_names.items())}
        query = request.args.to_dict(flat=False)
        if page != "overlay":
            query.pop("tick", None)
        if page in ("compare", "overlay"):
            query[page] = ["1"]

        def export_url(name: str, kind: str) -> str:
            return url_for("export", name=lasting.get(name, name), kind=kind, **_known(query))

        charts, tables = found.exhibits
        values = {"charts": charts, "tables": tables, "export_url": export_url}
        return _render(found.template, *found.packages, **found.values | values)

    @app.get("/export/<name>.<kind>")
    def export(name: str, kind: Any) -> Response:
        found = shown(next((p for p in ("run", "compare", "overlay") if p in request.args), ""))
        (charts, tables), name = found.exhibits, found.lasting_names.get(name, name)
        if name in charts and kind in ("json", *get_args(FigureFormat)):
            with _drawing:
                chart = charts[name]()
            if kind == "json":
                return jsonify(for_screen(chart, _view()))
            contents = export_figure(for_paper(chart, _view()), kind)
        elif name in tables and kind in get_args(TableFormat):
            contents = export_table(tables[name], kind).encode(errors="backslashreplace")
        else:
            raise MinrankError(f"There is no {name}.{kind} here.")
        response = Response(contents, mimetype=_TYPES[kind])
        response.headers.set(
            "Content-Disposition", "attachment", filename=secure_filename(f"{name}.{kind}")
        )
        return response

    @app.get("/report")
    def report() -> Response:
        file = directory.folder(request.args["in"]).report
        if not file.is_file():
            raise MinrankError("These results have no report.html.")
        # The sandbox keeps a stored page's scripts away from the rest of the folder.
        policy = f"{_POLICY}; sandbox allow-scripts allow-downloads"
        return Response(
            file.read_bytes(), mimetype="text/html", headers={"Content-Security-Policy": policy}
        )

    @app.get("/vega.js")
    def script() -> Response:
        return Response(
            vega.bundle(), mimetype="text/javascript", headers={"Cache-Control": "max-age=3600"}
        )

    @app.errorhandler(MinrankError)
    def refuse(error: MinrankError) -> tuple[str, int]:
        return _render("error.html", title="Not available", message=str(error)), 404

    @app.errorhandler(Unauthorized)
    def ask_for_token(_: Unauthorized) -> tuple[str, int]:
        message = "Open the address that `minrank dashboard` printed, with its ?token=."
        return _render("error.html", title="The token is missing or wrong", message=message), 401

    @app.after_request
    def confine(response: Response) -> Response:
        response.headers.setdefault("Content-Security-Policy", _POLICY)
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    return app


def _asked() -> Asked:
    typed = {key: request.args.get(key, "") for key in ("filter", "sort", "columns")}
    return Asked(**typed, ticked=set(request.args.getlist("tick")))


def _view() -> View:
    spacing: Any = request.args.get("scale")
    if spacing:
        check_among("scale", spacing, get_args(Spacing))
    zoom = {name: request.args.getlist(name, type=float) for name in "xy" if name in request.args}
    for name, ends in zoom.items():
        if len({*ends}) != 2 or not all(map(math.isfinite, ends)):
            raise MinrankError(f"{name} takes the two ends of its axis: {name}=1&{name}=8.")
    width = max(COLUMN_POINTS, request.args.get("width", View.width, type=int))
    return View(spacing, request.args.getlist("hide"), zoom, min(width, _WIDEST))


def _known(query: dict[str, list[str]]) -> dict[str, Any]:
    keys = ("in", "run", "compare", "overlay", "metric", "tick", "filter", "sort", "columns")
    return {key: query[key] for key in keys if key in query}


def _render(template: str, *packages: str, **values: Any) -> str:
    shared = {
        "url_for": url_for,
        "asked": _asked(),
        "folders": request.args.getlist("in"),
        "page": (request.view_args or {}).get("page"),
        "most_rows": None if "all" in request.args else _MOST_ROWS,
    }
    source = templates("minrank.dashboard", *packages).get_template(template)
    # A file's name need not be valid UTF-8.
    return source.render(shared | values).encode(errors="backslashreplace").decode()


def _require_token(app: Flask, token: str) -> None:
    """Every route then needs `?token=`, or the cookie that such a request is given.

    Listening on loopback is not enough: other users of the machine can reach it too.
    """
    digest = _digest(token)

    def has_token() -> bool:
        return hmac.compare_digest(_digest(request.args.get("token", "")), digest)

    @app.before_request
    def admit() -> AnyResponse | None:
        cookie = request.cookies.get(_cookie_name(), "")
        if not has_token() and not hmac.compare_digest(_digest(cookie), _digest(digest)):
            abort(401)
        # A browser would keep the token in its bookmarks. A script may have no cookies to follow with.
        if "token" in request.args and request.headers.get("Sec-Fetch-Mode") == "navigate":
            query = urlencode(
                [pair for pair in request.args.items(multi=True) if pair[0] != "token"]
            )
            return redirect(f"{request.base_url}?{query}".removesuffix("?"))
        return None

    @app.after_request
    def remember(response: Response) -> Response:
        # A request for a foreign host gets 400, and has no port to name a cookie by.
        if has_token() and response.status_code != 400:
            # Strict would withhold it after the redirect, if the address was a link on another site.
            response.set_cookie(_cookie_name(), digest, httponly=True, samesite="Lax")
        response.headers["Referrer-Policy"] = "no-referrer"
        return response


def _cookie_name() -> str:
    """A host's ports share their cookies. The port is the browser's, which a tunnel may change."""
    return f"minrank-{request.host.partition(':')[2] or 80}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
