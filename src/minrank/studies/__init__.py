"""Whole jobs, from settings to a published answer."""
