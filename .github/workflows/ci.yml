# UNTESTED: actionlint accepts this file, but it has never run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # Earlier releases are built from the history.
          fetch-depth: 0
      - name: Run every check
        # The runner's conda fetches Ollama, and Node 22 if it has an older one.
        run: PATH=$PATH:$CONDA/condabin .ci/run
