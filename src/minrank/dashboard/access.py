"""Admits only those who hold the token. Other users of the machine can reach loopback too."""

import hashlib
import hmac
from urllib.parse import urlencode

from flask import Flask, Response, abort, redirect, request
from werkzeug.wrappers import Response as AnyResponse


def require_token(app: Flask, token: str) -> None:
    """Every route then needs `?token=`, or the cookie that such a request is given."""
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
