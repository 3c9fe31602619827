#!/usr/bin/env bash
# Installs the pinned outside clients into this folder. Needs Python 3.11 and Node 20, or later ones.
set -euo pipefail
cd "$(dirname "$0")"

python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --requirement requirements.txt
npm ci --ignore-scripts --no-audit --no-fund --loglevel error

# The conformance suite alone needs Node 22.
if [ "$(node --print 'parseInt(process.versions.node)')" -lt 22 ] && [ ! -x .node/bin/node ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "The conformance suite needs Node 22. Install it, or a conda to fetch it with." >&2
        exit 1
    }
    "$conda" create --yes --quiet --prefix "$PWD/.node" \
        --override-channels --channel conda-forge nodejs=22
fi

# The dashboard's test drives the system's own Chromium, or the browser that CHROMIUM names.
if [ -z "${CHROMIUM:-}" ] && ! command -v chromium chromium-browser google-chrome >/dev/null; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The dashboard's test needs Chromium. Install it, or name it in CHROMIUM." >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        chromium fonts-dejavu-core >/dev/null
fi
