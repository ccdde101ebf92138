"""The entry point, and the commands that serve every kind of result."""
