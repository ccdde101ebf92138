"""Config groups, their schema, and the description of one run."""
