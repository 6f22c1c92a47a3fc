name: Linux

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: linux-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: Python ${{ matrix.python }}, pixi ${{ matrix.pixi }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        # The oldest and the newest that are supported.
        python: ["3.10", "3.x"]
        pixi: [v0.68.0, latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: prefix-dev/setup-pixi@v0.9.0
        with:
          pixi-version: ${{ matrix.pixi }}
          run-install: false
      - run: sudo apt-get update && sudo apt-get install --yes zsh fish
      - run: python -m pip install --editable ".[dev]"
      - run: ruff check
      - run: ruff format --check
      - run: mypy
      - run: lint-imports
      - run: pytest -n auto

  everything:
    name: slow tests and the oldest dependencies
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # The real stacks take about 40 GB.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: sudo apt-get update && sudo apt-get install --yes zsh fish
      - run: bash .ci/run --without-labs
