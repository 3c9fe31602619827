#!/usr/bin/env bash
# Lints both programs for macOS and Windows, on Linux. It compiles their C libraries for each, but
# neither links nor runs anything. Needs micromamba and Python, and about ten minutes.
set -euo pipefail
cd "$(dirname "$0")/.."

# A standard library fits only the compiler that built it, so both come from conda-forge.
rust=1.94.0
targets=(aarch64-apple-darwin x86_64-pc-windows-gnu)
folder=${CARGO_TARGET_DIR:-$PWD/target}/cross

if [ ! -d "$folder/rust" ]; then
    libraries=("${targets[@]/#/rust-std-}")
    micromamba create --yes --quiet --prefix "$folder/rust" --override-channels --channel conda-forge \
        "rust=$rust" "${libraries[@]/%/=$rust}"
fi
[ -d "$folder/zig" ] || python3 -m venv "$folder/zig"
"$folder/zig/bin/pip" install --quiet --disable-pip-version-check ziglang cargo-zigbuild

for target in "${targets[@]}"; do
    PATH=$folder/rust/bin:$folder/zig/bin:$PATH cargo-zigbuild clippy --target-dir "$folder/build" \
        --target "$target" --locked --package batcher-mcp --package health-monitor-mcp -- -D warnings
done
