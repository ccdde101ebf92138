"""Charts, tables and pages. They know runs and verdicts, and no single question."""
