"""Compiles the package's extension for this Python, and the plug-in for this PyTorch. Its argument is the bundle."""

import json
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import warmalloc.torch


def main(bundle: Path) -> None:
    package = Path(warmalloc.__file__).parent
    version = (bundle / "version").read_text().split()[0]
    subprocess.run(
        [
            *shlex.split(os.environ.get("CXX") or "c++"),
            *("-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", f'-DWARMALLOC_PACKAGE_VERSION="{version}"'),
            *(f"-I{folder}" for folder in (package / "include", bundle / "bindings", sysconfig.get_path("include"))),
            *sorted(bundle.glob("bindings/*.cc")),
            *(f"-L{package / 'lib'}", "-lwarmalloc"),
            *("-o", package / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}"),
        ],
        check=True,
    )
    import torch._dynamo  # Its bytecode is then ready for the jobs.

    warmalloc.torch.install()
    print(json.dumps({"kind": "versions", "python": platform.python_version(), "pytorch": torch.__version__}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
