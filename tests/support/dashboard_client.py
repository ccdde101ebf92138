from pathlib import Path

from minrank.dashboard.app import make_app

TOKEN = "open sesame & é"


def signed_in(app):
    """Return a client that has traded the token for the cookie."""
    client = app.test_client()
    client.get("/static/update.js", query_string={"token": TOKEN}).close()
    return client


def dashboard(root="."):
    app = make_app(Path(root), TOKEN)
    app.testing = True
    return signed_in(app)
