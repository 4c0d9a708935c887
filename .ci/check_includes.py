"""Checks that the C++ includes run one way, as lint-imports does for Python."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What the files in each folder of csrc/ may include, besides each other and system headers.
ALLOWED = {
    "runtime": set(),
    "simd": {"runtime"},
    "conv": {"runtime", "simd"},
    "rnn": {"runtime", "simd", "conv"},
    "crf": {"runtime", "simd"},
    "bindings": {"runtime", "simd", "conv", "rnn", "crf", "Python"},
}
INCLUDE = re.compile(r'\s*#\s*include\s*["<](.+?)[">]')


def layer_of(header: str, source: Path, root: Path) -> str | None:
    if header == "Python.h" or header.startswith("pybind11/"):
        return "Python"
    for path in ((source.parent / header).resolve(), (root / header).resolve()):
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root).parts[0]
    return None


def violations(root: Path) -> Iterator[str]:
    for source in sorted([*root.rglob("*.h"), *root.rglob("*.cpp")]):
        name, layer = source.relative_to(root.parent), source.relative_to(root).parts[0]
        if layer not in ALLOWED:
            yield f"{name}: expected it in one of {', '.join(ALLOWED)}"
            continue
        for number, line in enumerate(source.read_text(encoding="utf-8").splitlines(), 1):
            match = INCLUDE.match(line)
            if match and layer_of(match[1], source, root) not in {None, layer, *ALLOWED[layer]}:
                yield f"{name}:{number}: {layer}/ may not include {match[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]).resolve())) or 0)
