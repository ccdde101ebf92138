"""Published claims. Each module here lists some in `CLAIMS`."""
