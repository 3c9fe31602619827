#!/usr/bin/env bash
# Builds both programs, sorts the example tickets, and shows what batching saved.
# It uses your provider if one is configured, and otherwise a small model on this computer.
#
#   QUICKSTART_PROFILE   the Cargo profile to build (default: release)
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
tickets=$root/examples/tickets.txt
profile=${QUICKSTART_PROFILE:-release}
target=${CARGO_TARGET_DIR:-$root/target}
case $profile in
    dev) programs=$target/debug ;;
    *) programs=$target/$profile ;;
esac

step() { printf '\n== %s\n' "$1" >&2; }
say() { printf '%s\n' "$@" >&2; }

# Arguments, if any, are a command to run it under.
sort_tickets() {
    step "Sorting examples/tickets.txt"
    "$@" "$programs/batcher-mcp" run "$tickets" \
        --system-file "$root/examples/tickets-system.txt" --choices billing,delivery,login \
        >"$BATCHER_DATA_DIR/answers.jsonl"
}

step "Building"
if ! command -v cargo >/dev/null; then
    say "This needs Rust. Install it from https://rustup.rs and run this again."
    exit 1
fi
cargo build --manifest-path "$root/Cargo.toml" --target-dir "$target" \
    --locked --workspace --bins --profile "$profile"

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
        sort_tickets || outcome=$?
        ;;
    3)
        say "None is configured, so this uses a real model on this computer. It is a very small" \
            "one, and will get many tickets wrong. The README says how to name your own."
        sort_tickets "$root/scripts/local-model.sh" || outcome=$?
        ;;
    *)
        say "$findings"
        exit "$checked"
        ;;
esac
# 1 means that some tickets failed, which the report counts. After worse there is nothing to report.
[ "$outcome" -le 1 ] || exit "$outcome"

step "The answers, from $BATCHER_DATA_DIR/answers.jsonl"
sed -e 's/.*"answer":"\([a-z]*\)".*/\1/' -e 's/^{.*/(failed)/' "$BATCHER_DATA_DIR/answers.jsonl" |
    paste - "$tickets" | expand -t 10

step "What the monitor counted"
"$programs/health-monitor-mcp" report
exit "$outcome"
