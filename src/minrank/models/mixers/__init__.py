"""The layers in which tokens meet."""
