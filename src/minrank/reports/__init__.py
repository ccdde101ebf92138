"""Verdicts, tables and pages, made from stored results alone."""
