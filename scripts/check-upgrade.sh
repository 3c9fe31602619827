#!/usr/bin/env bash
# Builds a release from Git's history, and migrates a store while that release is still using it.
# With --record, keeps the stores that the release writes in tests/stores instead.
# Usage: check-upgrade.sh [--record] [COMMIT]
set -euo pipefail
cd "$(dirname "$0")/.."

test=a_release_that_is_still_running
if [ "${1:-}" = --record ]; then
    test=record_the_stores_of_a_release
    shift
fi
export RELEASE=${1:-30c0f46}
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export RELEASED_PROGRAMS=$target/releases/$RELEASE

if [ ! -x "$RELEASED_PROGRAMS/batcher-mcp" ]; then
    source=$(mktemp -d)
    trap 'rm -rf "$source"' EXIT
    git archive "$RELEASE" | tar -x -C "$source"
    # It shares the build directory and the features, so that no dependency is built again. But
    # Cargo would then take either tree's crates for the other's.
    cargo clean --quiet --workspace
    (cd "$source" && cargo build --workspace --locked --bins --test suite --target-dir "$target")
    mkdir -p "$RELEASED_PROGRAMS"
    cp "$target/debug/"{batcher-mcp,health-monitor-mcp} "$RELEASED_PROGRAMS"
    cargo clean --quiet --workspace
fi
cargo test --workspace --locked --test suite -- --ignored "upgrade::$test"
