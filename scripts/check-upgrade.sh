#!/usr/bin/env bash
# Builds a release from Git's history, and migrates a store while that release is still using it.
# With --record, keeps the stores that the release writes in tests/stores instead, and a dump of its copy of
# them in PostgreSQL.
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

if [ "$test" = record_the_stores_of_a_release ]; then
    data=$(mktemp -d)
    cp "tests/stores/$RELEASE/"*.db "$data"
    echo '{}' >"$data/config.json"
    # shellcheck disable=SC2016 # The inner shell has the database's URL.
    scripts/postgres.sh with bash -ec 'BATCHER_DATABASE_URL=$TEST_DATABASE_URL "$@" >&2
        pg_dump --no-owner --rows-per-insert 100 "$TEST_DATABASE_URL"' - \
        "$RELEASED_PROGRAMS/batcher-mcp" copy-to-database --data-dir "$data" --config "$data/config.json" |
        grep -vE '^(--|\\|$)' >"tests/stores/$RELEASE/postgres.sql"
    rm -r "$data"
fi
