# These run the tools of the active environment, so they download nothing.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: import-contracts
        name: import contracts
        entry: lint-imports
        language: system
        files: ^(src/.*\.pyi?|pyproject\.toml)$
        pass_filenames: false
