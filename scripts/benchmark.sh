#!/usr/bin/env bash
# Compares the built programs with LiteLLM's proxy and TensorZero's embedded gateway, which it
# installs from PyPI under the build directory. Linux only.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ -z "${PEERS_PYTHON:-}" ]; then
    peers=${CARGO_TARGET_DIR:-$PWD/target}/peers
    [ -d "$peers" ] || python3 -m venv "$peers"
    "$peers/bin/pip" install --quiet --disable-pip-version-check \
        'litellm[proxy]==1.108.*' 'tensorzero==2026.6.*'
    export PEERS_PYTHON=$peers/bin/python
fi
cargo bench --workspace --locked --bench gateways
