#!/usr/bin/env bash
# Builds both programs, sorts the example orders by colour, scores that, and shows what
# batching saved.
# It uses your provider if one is configured, and otherwise a small model on this computer.
#
#   QUICKSTART_PROFILE   the Cargo profile to build (default: release)
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
orders=$root/examples/orders.csv
profile=${QUICKSTART_PROFILE:-release}
target=${CARGO_TARGET_DIR:-$root/target}
case $profile in
    # With the tests, the dependencies have the features that `cargo test` has built them with.
    dev) programs=$target/debug targets=(--bins --tests) ;;
    *) programs=$target/$profile targets=(--bins) ;;
esac

step() { printf '\n== %s\n' "$1" >&2; }
say() { printf '%s\n' "$@" >&2; }

# Arguments, if any, are a command to run it under.
sort_orders() {
    step "Sorting examples/orders.csv"
    "$@" "$programs/batcher-mcp" run "$orders" --template '{{ item.note }}' --expect colour \
        --system-file "$root/examples/orders-system.txt" --choices red,blue,green,black \
        >"$BATCHER_DATA_DIR/answers.jsonl"
}

step "Building"
if ! command -v cargo >/dev/null; then
    say "This needs Rust. Install it from https://rustup.rs and run this again."
    exit 1
fi
cargo build --manifest-path "$root/Cargo.toml" --target-dir "$target" \
    --locked --workspace "${targets[@]}" --profile "$profile"

# Empty each time, so that the report shows this run alone and your own data is left alone.
export BATCHER_DATA_DIR=$target/quickstart
rm -rf "$BATCHER_DATA_DIR"
mkdir -m 700 "$BATCHER_DATA_DIR"

step "Looking for a provider"
checked=0 outcome=0
findings=$("$programs/batcher-mcp" check 2>&1) || checked=$?
case $checked in
    0)
        say "$findings"
        sort_orders || outcome=$?
        ;;
    3)
        say "None is configured, so this uses a real model on this computer. It is a very small" \
            "one, so the task is easy and it may still err. The README says how to name your own."
        sort_orders "$root/scripts/local-model.sh" || outcome=$?
        ;;
    *)
        say "$findings"
        exit "$checked"
        ;;
esac
# 1 means that some orders failed, which the report counts. After worse there is nothing to report.
[ "$outcome" -le 1 ] || exit "$outcome"

step "The first answers, from $BATCHER_DATA_DIR/answers.jsonl"
sed -n -e '11q' -e 's/.*"answer":"\([a-z]*\)".*"note":"\([^"]*\)".*/\1:\2/p' \
    "$BATCHER_DATA_DIR/answers.jsonl" | tr : '\t' | expand -t 10

step "What the monitor counted"
"$programs/health-monitor-mcp" report
exit "$outcome"
