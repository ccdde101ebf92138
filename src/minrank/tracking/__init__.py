"""Copies stored results to Weights & Biases, and to TensorBoard."""
