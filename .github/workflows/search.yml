# docs/nightly.md explains how to set this up.
name: Search for new faults

on:
  schedule:
    - cron: "17 14 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly # so that it never disturbs the nightly run's timings

jobs:
  search:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          CONFORMANCE_CUDA: ${{ vars.CUDA || '13' }}
          TENSORRT: ${{ vars.TENSORRT }}
        run: |
          python -m venv .venv
          if [ -n "$TENSORRT" ]; then
            .venv/bin/pip install --editable . "$TENSORRT"
          else
            .venv/bin/pip install --editable '.[tensorrt]'
          fi
      - name: Search, and list the finds that have no rule or fix
        env:
          CONFORMANCE_GRAPHS: ${{ vars.GRAPHS || '100' }}
          PLANS: ${{ vars.PLANS }}
        run: |
          ln -s "${PLANS:-$HOME/conformance-plans}/search" kept
          PATH=$PWD/.venv/bin:$PATH bash .ci/search "$(readlink kept)" --require-gpu -n auto
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: finds
          path: kept/finds
          if-no-files-found: ignore
          retention-days: 7
