# This workflow has been checked with actionlint, but has not yet run on GitHub.
name: book

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    name: Linux, ${{ matrix.name }} torch
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest, torch: "torch==2.11.*", python: "3.11" }
          - { name: newest, torch: torch, python: "3.13" }
    env:
      PIP_CONSTRAINT: /tmp/constraints.txt
      PIP_NO_CACHE_DIR: "1"
      REQUIRE_SITE: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: echo '${{ matrix.torch }}' > "$PIP_CONSTRAINT"
      - run: make book
      - run: make test WORKERS=4
      - if: matrix.name == 'newest'
        run: make lint
      - if: matrix.name == 'newest'
        uses: actions/upload-pages-artifact@v3
        with:
          path: _build/html

  as-mac:
    name: Linux, with a stand-in for a Mac
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1"
      METAL_SOURCES: /tmp/metal
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test-as-mac WORKERS=4
      - name: Keep every Metal source that was compiled
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: metal
          path: ${{ env.METAL_SOURCES }}
          if-no-files-found: error

  metal:
    name: Apple's compiler, Metal ${{ matrix.versions }}
    needs: as-mac
    if: ${{ !cancelled() }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, versions: "3.1 3.2" }
          - { os: macos-26, versions: "4.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: metal
          path: build/metal
      - name: Install the compiler, which Xcode 26 leaves out
        if: matrix.os == 'macos-26'
        run: xcodebuild -downloadComponent MetalToolchain
      - run: python3 tests/metal_sources.py build/metal ${{ matrix.versions }}

  macos:
    name: macOS, on the GPU if it has one
    needs: metal
    if: ${{ !cancelled() }}
    runs-on: macos-15
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make setup
      - name: Look for a GPU
        id: gpu
        run: |
          if .venv/bin/python -c 'import torch; torch.ones(1, device="mps").add(1).item()'; then
            echo "mps=true" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::This runner has no working MPS device, so no kernel was run."
          fi
      - if: steps.gpu.outputs.mps == 'true'
        run: make test

  pages:
    if: github.ref == 'refs/heads/main' && github.event_name != 'pull_request'
    needs: linux
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
