name: tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  suite:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - { python: "3.10", lowest: "1" }
          - { python: "3.x", lowest: "" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: tests/run
        env:
          LOWEST: ${{ matrix.lowest }}

  real:
    strategy:
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: bash .ci/run

  windows:
    runs-on: windows-latest
    env:
      LIBTORCH_VERSION: 2.9.1+cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install . torch==2.9.1
      - run: python hooks/cmake/write_checkpoint.py checkpoint.pt
      - run: cmake -S hooks/cmake -B build "-DCMAKE_PREFIX_PATH=$(provision libtorch)"
      # With no --config Visual Studio builds Debug, which must take the release runtime.
      - run: cmake --build build
      - run: build/Debug/read_checkpoint.exe checkpoint.pt
      - run: provision doctor build/Debug/read_checkpoint.exe
      - run: provision bundle build/Debug/read_checkpoint.exe -o bundle
      - run: bundle/bin/read_checkpoint.exe checkpoint.pt
