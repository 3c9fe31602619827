#!/usr/bin/env bash
# Installs the pinned outside clients into this folder. Needs Python 3.11 and Node 20, or later ones.
set -euo pipefail
cd "$(dirname "$0")"

python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --requirement requirements.txt
npm ci --ignore-scripts --no-audit --no-fund --loglevel error
