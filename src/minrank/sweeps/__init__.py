"""`minrank train`: every combination of some settings, and the smallest rank that solves the task."""
