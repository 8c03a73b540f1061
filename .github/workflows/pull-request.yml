name: CPU checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/checkout@v6
        with:
          repository: NVIDIA/TensorRT
          sparse-checkout: include
          path: tensorrt
      - name: Install what the tests of C++ plugins need
        run: |
          sudo cp tensorrt/include/*.h /usr/local/include && rm -rf tensorrt
          sudo apt-get update && sudo apt-get install --yes --no-install-recommends cmake g++ nvidia-cuda-toolkit
      - run: bash .ci/run
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: report-${{ matrix.python }}
          path: .conformance
          include-hidden-files: true

  branches:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install tox && tox -e branches
