"""Makes a wheel that holds both programs and the Python package, for `pip install` and `uvx`.

    python3 scripts/make-wheel.py PROGRAMS FOLDER

PROGRAMS is a folder with both programs, built on this computer. The wheel is written to FOLDER, and
its path is printed. The usual tool, maturin, takes the programs of only one crate.
"""

import base64
import hashlib
import platform
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ["batcher-mcp", "health-monitor-mcp"]
SUMMARY = "MCP servers that send many small LLM prompts as few requests, and show what that saved"


def platform_tag() -> str:
    """The oldest system that programs built here run on."""
    machine = platform.machine().lower()
    match platform.system(), platform.libc_ver():
        case "Linux", ("glibc", version):
            return f"manylinux_{version.replace('.', '_')}_{machine}"
        case "Linux", _:
            return f"linux_{machine}"
        case "Darwin", _:
            # What Rust builds for unless it is told otherwise.
            return "macosx_11_0_arm64" if machine == "arm64" else "macosx_10_12_x86_64"
        case "Windows", _:
            return f"win_{machine}"
        case system, _:
            sys.exit(f"A wheel cannot be for {system}. Install with Cargo instead.")


def contents(programs: list[Path], version: str, tag: str) -> dict[str, bytes]:
    """The wheel's files. An installer puts those under `scripts` side by side on the PATH."""
    name = f"llm_batcher-{version}"
    metadata = [
        "Metadata-Version: 2.4",
        "Name: llm-batcher",
        f"Version: {version}",
        f"Summary: {SUMMARY}",
        "Requires-Python: >=3.10",
        "License-Expression: MIT",
        "License-File: LICENSE",
        "Description-Content-Type: text/markdown",
        "",
        (ROOT / "README.md").read_text(encoding="utf-8"),
    ]
    wheel = f"Wheel-Version: 1.0\nGenerator: llm-batcher\nRoot-Is-Purelib: false\nTag: {tag}\n"
    files = {f"{name}.data/scripts/{program.name}": program.read_bytes() for program in programs}
    for source in sorted((ROOT / "python/llm_batcher").glob("*.*")):
        files[f"llm_batcher/{source.name}"] = source.read_bytes()
    files[f"{name}.dist-info/licenses/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files[f"{name}.dist-info/METADATA"] = "\n".join(metadata).encode()
    files[f"{name}.dist-info/WHEEL"] = wheel.encode()
    record = [f"{path},sha256={digest(data)},{len(data)}\n" for path, data in files.items()]
    own = f"{name}.dist-info/RECORD"
    return files | {own: "".join([*record, f"{own},,\n"]).encode()}


def digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    built, folder = map(Path, sys.argv[1:])
    suffix = ".exe" if platform.system() == "Windows" else ""
    programs = [built / f"{name}{suffix}" for name in PROGRAMS]
    for program in programs:
        if not program.is_file():
            sys.exit(f"{program} is missing. Build both programs, or name their folder.")
    version = subprocess.check_output([programs[0].resolve(), "--version"], text=True).split()[-1]
    tag = f"py3-none-{platform_tag()}"

    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"llm_batcher-{version}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, data in contents(programs, version, tag).items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (stat.S_IFREG | (0o755 if "/scripts/" in path else 0o644)) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    print(wheel)


if __name__ == "__main__":
    main()
