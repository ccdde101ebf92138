"""Trains runs to their end, alone or as a stack."""
