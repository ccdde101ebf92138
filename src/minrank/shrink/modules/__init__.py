"""Narrows the heads of any trained module, whose attention is found in its exported graph."""
