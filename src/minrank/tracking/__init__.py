"""Copies stored results to Weights & Biases."""
