name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # .ci/run installs Debian's packages. Ubuntu's Chromium is a snap.
    container:
      image: python:3.11-bookworm
      options: --init
    env:
      # The CPU build of torch, in place of 6 GB of CUDA libraries.
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
