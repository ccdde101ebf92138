"""Loads and measures pretrained models, for `audit` and `shrink`."""
