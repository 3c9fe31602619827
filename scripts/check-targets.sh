#!/usr/bin/env bash
# Lints both programs for macOS and Windows, on Linux. It compiles their C libraries for each, but
# neither links nor runs anything. Needs micromamba and Python, and about ten minutes.
set -euo pipefail
cd "$(dirname "$0")/.."

# A standard library fits only the compiler that built it, so both come from conda-forge.
rust=1.94.0
targets=(aarch64-apple-darwin x86_64-pc-windows-msvc)
folder=${CARGO_TARGET_DIR:-$PWD/target}/cross

if [ ! -d "$folder/rust" ]; then
    libraries=("${targets[@]/#/rust-std-}")
    micromamba create --yes --quiet --prefix "$folder/rust" --override-channels --channel conda-forge \
        "rust=$rust" "${libraries[@]/%/=$rust}"
fi
[ -d "$folder/zig" ] || python3 -m venv "$folder/zig"
"$folder/zig/bin/pip" install --quiet --disable-pip-version-check ziglang

# Zig has the C headers of both systems; for Windows, those of MinGW.
tool() {
    printf '#!/usr/bin/env bash\nexec "%s" -m ziglang %s "$@"\n' "$folder/zig/bin/python" "$2" >"$folder/$1"
    chmod +x "$folder/$1"
    echo "$folder/$1"
}
CC_aarch64_apple_darwin=$(tool cc-macos 'cc -target aarch64-macos')
CC_x86_64_pc_windows_msvc=$(tool cc-windows 'cc -target x86_64-windows-gnu')
AR_aarch64_apple_darwin=$(tool ar ar)
AR_x86_64_pc_windows_msvc=$(tool llvm-lib lib)
export CC_aarch64_apple_darwin CC_x86_64_pc_windows_msvc AR_aarch64_apple_darwin AR_x86_64_pc_windows_msvc
# Its names for targets are not Rust's, so it must be given none but its own.
export CRATE_CC_NO_DEFAULTS=1

for target in "${targets[@]}"; do
    PATH=$folder/rust/bin:$PATH cargo clippy --target-dir "$folder/build" --target "$target" \
        --locked --package batcher-mcp --package health-monitor-mcp -- -D warnings
done
