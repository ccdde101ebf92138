"""Tells one version of a user's code from another. `own.py` is the way in."""
