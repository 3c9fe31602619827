#!/usr/bin/env bash
# Installs a wheel into a new environment with pip, runs it with uvx, and has the installed programs
# do the main job, also from Python.
#
#   scripts/check-wheel.sh WHEEL
set -euo pipefail

[ $# -eq 1 ] || { echo "Usage: $0 WHEEL" >&2; exit 2; }
wheel=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m venv "$scratch/venv"
programs=$scratch/venv/bin
[ -d "$programs" ] || programs=$scratch/venv/Scripts
"$programs/pip" install --quiet --disable-pip-version-check --no-index "$wheel"
"$programs/pip" install --quiet --disable-pip-version-check uv --requirement tests/python/requirements.txt

# With nothing else on the PATH, so that no Rust can be in play.
for program in batcher-mcp health-monitor-mcp; do
    PATH=$programs UV_CACHE_DIR=$scratch/uv \
        "$programs/uvx" --quiet --offline --python "$programs/python" --from "$wheel" "$program" --version
done
TEST_PROGRAMS=$programs cargo test --workspace --locked --test suite -- --include-ignored host_config workbooks python::
