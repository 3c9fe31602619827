#!/usr/bin/env bash
# Runs a command with a small real model served on loopback, and BATCHER_CONFIG pointing at it.
#
#   scripts/local-model.sh COMMAND [ARGUMENT...]
#
#   LOCAL_MODEL     a Hugging Face model that Ollama can import, in a single model.safetensors
#   LOCAL_CONTEXT   its context, in tokens
#   LOCAL_CACHE     where the model, and Ollama if it had to be installed, are kept
#
# The command also gets LOCAL_MODEL_URL and LOCAL_MODEL_NAME, to write a configuration of its own.
set -euo pipefail

model=${LOCAL_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
context=${LOCAL_CONTEXT:-8192}
case $(uname) in
    Darwin) user_cache=$HOME/Library/Caches ;;
    *) user_cache=$HOME/.cache ;;
esac
cache=${LOCAL_CACHE:-${XDG_CACHE_HOME:-$user_cache}/llm-batcher}
name=$(printf %s "$model" | tr '[:upper:]' '[:lower:]')

say() { printf '%s\n' "$@" >&2; }
# 125, as for `env` and `timeout`, tells our own failure from the command's.
fail() { say "$@"; exit 125; }

find_ollama() {
    ollama=$(command -v ollama) && return
    ollama=$cache/ollama/bin/ollama
    [ -x "$ollama" ] && return
    local conda
    for conda in micromamba mamba conda; do
        command -v "$conda" >/dev/null || continue
        say "Installing Ollama from conda-forge into $cache/ollama"
        "$conda" create --yes --quiet --prefix "$cache/ollama" \
            --override-channels --channel conda-forge 'ollama=*=cpu*' >&2 && return
    done
    fail "A local model needs Ollama. Install it from https://ollama.com/download (on macOS," \
        "\`brew install ollama\` works too) and run this again."
}

# A server of our own, so that the user's Ollama and its models are left alone.
start_ollama() {
    # Ollama writes a key under HOME. Port 0 has the system pick a free one, which the log names.
    : >"$scratch/log"
    HOME=$cache OLLAMA_MODELS=$cache/models OLLAMA_HOST=127.0.0.1:0 OLLAMA_NO_CLOUD=1 \
        OLLAMA_CONTEXT_LENGTH=$context OLLAMA_NUM_PARALLEL=1 OLLAMA_KEEP_ALIVE=-1 \
        "$ollama" serve >>"$scratch/log" 2>&1 &
    server=$!
    # No trap runs after SIGKILL, so a second process watches for that.
    (
        while kill -0 $$; do sleep 1; done
        kill "$server"
        rm -rf "$scratch"
    ) >/dev/null 2>&1 &
    watchdog=$!

    for _ in $(seq 600); do
        address=$(sed -n 's/.*Listening on \(127\.0\.0\.1:[0-9]*\) .*/\1/p' "$scratch/log")
        [ -n "$address" ] && return
        kill -0 "$server" 2>/dev/null || break
        sleep 0.1
    done
    fail "Ollama did not start. Its log ends:" "$(tail -n 20 "$scratch/log")"
}

stop_ollama() {
    local pid
    for pid in $watchdog $server; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" 2>/dev/null || true
    done
    rm -rf "$scratch"
}

ask_ollama() { HOME=$cache OLLAMA_HOST=$address "$ollama" "$@"; }

download() {
    local file=$1 folder=$2 progress=--silent
    [ -f "$folder/$file" ] && return
    [ -t 2 ] && progress=--progress-bar
    curl --fail --location --show-error "$progress" --retry 3 --continue-at - \
        --output "$folder/$file.part" "https://huggingface.co/$model/resolve/main/$file" ||
        fail "Could not download $file of $model. Check the name and your connection," \
            "then run this again: it goes on where it stopped."
    mv "$folder/$file.part" "$folder/$file"
}

import_model() {
    local folder=$cache/downloads/$name file
    say "Fetching $model from Hugging Face into $cache." \
        "This happens once. For a while it needs four times the download's size on disk."
    mkdir -p "$folder"
    for file in config.json tokenizer.json tokenizer_config.json model.safetensors; do
        download "$file" "$folder"
    done
    say "Importing it into Ollama"
    echo "FROM ." >"$folder/Modelfile"
    ask_ollama create "$name" --file "$folder/Modelfile" --quantize q8_0 >"$scratch/import" 2>&1 ||
        fail "Ollama could not import $folder. Check the free disk space, or delete that folder" \
            "to fetch it again. Ollama said:" "$(tail -n 1 "$scratch/import")"
    # The download and Ollama's working copies take several times the space of what it serves.
    rm -r "$folder"
    for file in "$cache"/models/blobs/sha256-*; do
        grep -rq "${file##*-}" "$cache/models/manifests" || rm "$file"
    done
}

[ $# -gt 0 ] || fail "Usage: $0 COMMAND [ARGUMENT...]"
mkdir -p "$cache"
cache=$(cd "$cache" && pwd)
find_ollama
scratch=$(mktemp -d) server='' watchdog=''
trap stop_ollama EXIT
start_ollama
ask_ollama show "$name" >/dev/null 2>&1 || import_model

export LOCAL_MODEL_URL=http://$address/v1 LOCAL_MODEL_NAME=$name BATCHER_CONFIG=$scratch/config.json
cat >"$BATCHER_CONFIG" <<JSON
{
  "providers": {
    "default": {
      "baseUrl": "$LOCAL_MODEL_URL",
      "model": "$LOCAL_MODEL_NAME",
      "temperature": 0,
      "structuredOutput": true,
      "maxConcurrent": 1,
      "contextTokens": $context
    }
  }
}
JSON
say "Serving $model at $LOCAL_MODEL_URL"
"$@"
