"""Put a folder of Metal sources through Apple's compiler: `metal_sources.py DIR VERSION...`.

`METAL_SOURCES=DIR make test-as-mac` fills the folder on Linux, with all that the chapters and the
tests compile. This script needs Xcode, but neither PyTorch nor a GPU.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "kernels"

# What `torch.mps.compile_shader` asks for on macOS 14, 15 and 26: see `compileLibrary` in PyTorch's
# aten/src/ATen/native/mps/OperationUtils.mm. The compiler's own default is fast maths.
SAFE = ["-fmetal-math-mode=safe", "-fmetal-math-fp32-functions=precise"]
OPTIONS = {"3.1": ["-fno-fast-math"], "3.2": SAFE, "4.0": SAFE}


def left_out(sources):
    """The package's Metal files that are part of no source."""
    texts = [source.read_text() for source in sources]
    files = {path: path.read_text() for path in sorted(KERNELS.rglob("*.metal"))}
    return [path for path, part in files.items() if not any(part.strip() in text for text in texts)]


def compiles(source, version):
    options = [f"-std=metal{version}", *OPTIONS[version]]
    command = ["xcrun", "metal", *options, "-c", source, "-o", os.devnull]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(f"{source} does not compile as Metal {version}:\n{result.stderr}")
    return not result.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("versions", nargs="+", choices=OPTIONS)
    arguments = parser.parse_args()
    sources = sorted(arguments.folder.glob("*.metal"))
    jobs = [(source, version) for source in sources for version in arguments.versions]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda job: compiles(*job), jobs))
    print(f"{sum(results)} of {len(results)} compilations succeeded.")
    for path in (missing := left_out(sources)):
        print(f"No source holds {path.relative_to(KERNELS.parent)}.")
    return 0 if all(results) and not missing else 1


if __name__ == "__main__":
    sys.exit(main())
