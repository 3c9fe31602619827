# UNTESTED: actionlint accepts this file, but it has never run on GitHub, and the programs have
# been built only for x86-64 Linux. So a tag makes a draft, for a person to try and then publish.
name: Release

on:
  push:
    tags: ["v*"]
  # By hand, it builds everything and releases nothing.
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest images, because a program needs a glibc as new as the one it was built on.
          - { platform: linux-x86_64, runner: ubuntu-22.04 }
          - { platform: linux-aarch64, runner: ubuntu-22.04-arm } # untested
          - { platform: macos-aarch64, runner: macos-15 } # untested
          - { platform: macos-x86_64, runner: macos-15-intel } # untested
          - { platform: windows-x86_64, runner: windows-2025 } # untested
    env:
      NAME: llm-batcher-${{ matrix.platform }}
      # So that the programs start on a Windows without the Visual C++ runtime.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build
        run: |
          rustup toolchain install stable --profile minimal --no-self-update
          rustup default stable
          cargo install --locked --no-track --root staged --path crates/batcher-mcp
          cargo install --locked --no-track --root staged --path crates/health-monitor-mcp
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: |
          version=$(staged/bin/batcher-mcp --version)
          if [ "v${version##* }" != "$GITHUB_REF_NAME" ]; then
            echo "::error::This is $version. Change the tag, or the version in Cargo.toml."
            exit 1
          fi
      - name: Do the main job
        run: cargo test --workspace --locked --test suite host_config
        env:
          TEST_PROGRAMS: ${{ github.workspace }}/staged/bin
      - name: Make the wheel, and try it
        run: |
          python3 scripts/make-wheel.py staged/bin dist
          scripts/check-wheel.sh dist/*.whl
      - name: Make the bundle and the archive
        run: |
          scripts/bundle.sh staged/bin "dist/$NAME.mcpb"
          mv staged/bin "$NAME"
          cp -R LICENSE README.md docs "$NAME"
          if [ "$RUNNER_OS" = Windows ]; then
            7z a "dist/$NAME.zip" "$NAME"
          else
            tar -czf "dist/$NAME.tar.gz" "$NAME"
          fi
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.platform }}
          path: dist/
          if-no-files-found: error

  draft:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - name: Draft the release
        run: |
          sha256sum llm?batcher-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes \
            llm?batcher-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
