#!/usr/bin/env bash
# Installs the last commit outside the checkout, once from git and once from its packages, and has
# each installation do the main job. Your own installation, configuration and data are left alone.
#
#   scripts/check-install.sh [--debug]
#
# Arguments go to `cargo install`.
set -euo pipefail
cd "$(dirname "$0")/.."

programs=(batcher-mcp health-monitor-mcp)
# Kept, so that dependencies are built once; apart, so that it replaces none of your own builds.
builds=${CARGO_TARGET_DIR:-$PWD/target}/check-install
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# These tests start both servers as each host would, and check the answers and the metrics.
try() {
    TEST_PROGRAMS=$1/bin cargo test --workspace --locked --test suite host_config:: |
        tee "$scratch/log"
    # A filter that matches nothing passes too.
    grep --quiet 'main_job.* ok$' "$scratch/log"
}

step "From git"
git clone --quiet . "$scratch/clone"
CARGO_TARGET_DIR=$builds cargo install --locked --root "$scratch/from-git" "$@" \
    --git "file://$PWD" "${programs[@]}"
try "$scratch/from-git"

step "From packages"
# Installing builds every package from its archive, which is all that verifying would do.
cargo package --manifest-path "$scratch/clone/Cargo.toml" --target-dir "$scratch/packed" \
    --locked --workspace --exclude llm-batcher-tests --no-verify
# A package has no profiles, and with other ones every dependency would be built again.
sed -n '/^\[profile/,$p' "$scratch/clone/Cargo.toml" >"$scratch/config.toml"
rm -rf "$scratch/clone"
for archive in "$scratch"/packed/package/*.crate; do
    name=${archive##*/} && name=${name%-[0-9]*}
    mkdir "$scratch/$name"
    # With the archive's fixed dates, Cargo would take an earlier build for this one.
    tar -xmzf "$archive" -C "$scratch/$name" --strip-components 1
    # The libraries are in no registry.
    case $name in
        llm-batcher-*) printf '[patch.crates-io.%s]\npath = "%s"\n' "$name" "$scratch/$name" ;;
    esac >>"$scratch/config.toml"
done
for program in "${programs[@]}"; do
    CARGO_TARGET_DIR=$builds cargo install --locked --root "$scratch/from-packages" "$@" \
        --config "$scratch/config.toml" --path "$scratch/$program"
done
try "$scratch/from-packages"

step "Both installations work"
