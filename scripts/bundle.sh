#!/usr/bin/env bash
# Makes a Claude Desktop bundle (MCPB) for this computer's platform. Needs Node.
#
#   scripts/bundle.sh [PROGRAMS [FILE]]
#
#   PROGRAMS   a folder that holds both programs (default: build them for release)
#   FILE       the bundle to write (default: target/llm-batcher.mcpb)
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
programs=${1:-$target/release}
bundle=${2:-$target/llm-batcher.mcpb}

fail() { printf '%s\n' "$1" >&2; exit 1; }

case $(uname) in
    Linux) platform=linux exe= ;;
    Darwin) platform=darwin exe= ;;
    MINGW* | MSYS* | CYGWIN*) platform=win32 exe=.exe ;;
    *) fail "A bundle cannot be for $(uname). Use \`batcher-mcp host-config\` instead." ;;
esac

mcpb=("$root/tests/clients/node_modules/.bin/mcpb")
if [ ! -x "${mcpb[0]}" ]; then
    command -v npx >/dev/null || fail "This needs Node. Install it from https://nodejs.org."
    mcpb=(npx --yes @anthropic-ai/mcpb@2.1.2)
fi

if [ $# -eq 0 ]; then
    cargo build --manifest-path "$root/Cargo.toml" --target-dir "$target" \
        --locked --workspace --bins --release
fi

contents=$(mktemp -d)
trap 'rm -rf "$contents"' EXIT
mkdir -p "$contents/server" "$(dirname "$bundle")"
for program in "$programs"/{batcher-mcp,health-monitor-mcp}"$exe"; do
    [ -f "$program" ] || fail "$program is missing. Build both programs, or name their folder."
    cp "$program" "$contents/server"
done
cp "$root/scripts/bundle/start.sh" "$contents/server"
cp "$root/LICENSE" "$contents"

version=$("$programs/batcher-mcp$exe" --version)
sed -e "s/@VERSION@/${version##* }/" -e "s/@PLATFORM@/$platform/" -e "s/@EXE@/$exe/" \
    "$root/scripts/bundle/manifest.json" >"$contents/manifest.json"

"${mcpb[@]}" validate "$contents/manifest.json"
"${mcpb[@]}" pack "$contents" "$bundle"
