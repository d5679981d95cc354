"""The process-wide allocators read their flags once, so most tests here start a process of their own."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SETTINGS = ("FLAGS_", "CUDA_DEVICE_", "CUDA_VISIBLE_", "OMP_", "MKL_", "KMP_", "GOMP_", "NULLGPU_MEMORY", "SLURM_")
SETTINGS += ("WARMALLOC_ENABLE", "WARMALLOC_RUN_ID")
PRELUDE = """\
import ctypes, json, warmalloc
MiB, GiB = 1 << 20, 1 << 30
process = ctypes.CDLL(None)
def raised(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")
def ledger():
    process.nullgpu_ledger.restype = ctypes.c_char_p
    return json.loads(process.nullgpu_ledger())
def set_neighbour(size, device=0):
    return process.nullgpu_set_neighbour(device, ctypes.c_size_t(size)) == 0
"""


def hear_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Python:
    """Starts interpreters in a scratch folder. Keyword arguments become environment variables."""

    def __init__(self, folder, launcher=(), **variables):
        self.folder = folder
        self.command = [*launcher, sys.executable]
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
        self.environment.update(variables)

    def add_to_path(self, folder):
        self.environment["PYTHONPATH"] = os.pathsep.join([str(folder), *filter(None, sys.path)])

    def start(self, *arguments, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        command = [*self.command, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=environment, cwd=self.folder, text=True, preexec_fn=hear_ctrl_c, **pipes)

    def run(self, *arguments, status=0, **variables):
        return self.finish(self.start(*arguments, **variables), status)

    def finish(self, process, status=0):
        try:
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def warmalloc(self, *arguments, **keywords):
        return self.run("-m", "warmalloc", *arguments, **keywords)

    def check(self, code, **keywords):
        """Runs code that makes its own assertions, after PRELUDE."""
        script = self.folder / "check.py"  # A file, so that a traceback shows the line that failed.
        script.write_text(PRELUDE + textwrap.dedent(code))
        return self.run(script, **keywords)


@pytest.fixture
def python(tmp_path):
    return Python(tmp_path)


@pytest.fixture
def simulator(tmp_path):
    return Python(tmp_path, FLAGS_warmalloc_device="simulated")


@pytest.fixture
def standin(tmp_path, cuda_build):
    return Python(tmp_path, launcher=[ROOT / "tests/standin/run"])


@pytest.fixture(scope="session")
def cuda_build():
    import warmalloc

    if b"libcudart.so" not in (warmalloc.library_dir() / "libwarmalloc.so").read_bytes():
        pytest.skip("built without CUDA")


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    """Holds the stand-in of standin_nvml.c, as both of the driver's libraries."""
    folder = tmp_path_factory.mktemp("nvml")
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", folder / name, HERE / "standin_nvml.c"], check=True)
    return folder


@pytest.fixture
def nvml(tmp_path, nvml_folder):
    return Python(tmp_path, LD_LIBRARY_PATH=str(nvml_folder))
