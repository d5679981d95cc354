"""Builds warmalloc as a newcomer does, on a machine that lacks what ours has. `make test-install` runs these.

Each test compiles the library again, unoptimised. Their folders lie alike so that ccache can share the objects.
"""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TORCH_ENVS = Path(os.environ.get("WARMALLOC_TORCH_ENVS") or CACHE / "warmalloc/envs")
BARE_MACHINE = [HERE / "hide", "toolkit", "abseil", "dev-packages", "--"]
NO_ABSEIL = [HERE / "hide", "abseil", "--"]
TRAINED = "peak allocated 432 MiB"
TRAIN = """
import torch
torch.autograd.set_multithreading_enabled(False)  # That thread can abort a process that exits right after a backward.
model = torch.nn.Linear(1024, 1024, device="cuda")
for _ in range(3):
    model(torch.ones(512, 1024, device="cuda")).sum().backward()
print("trained on", torch.cuda.get_allocator_backend())
"""


def run(*command, cwd=None, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    environment |= {
        "CXX": "c++",
        "CXXFLAGS": "-O0",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_GENERATOR": "Ninja",
    }
    environment |= {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def build(source, folder, *definitions, launcher=()):
    run(*launcher, "cmake", "-S", source, "-B", folder, *(f"-D{item}" for item in definitions), CCACHE_BASEDIR=ROOT)
    run(*launcher, "cmake", "--build", folder, CCACHE_BASEDIR=ROOT)


def simulate(*command):
    return run(*command, FLAGS_warmalloc_device="simulated")


@pytest.fixture(scope="module")
def sources():
    return Path(os.environ.get("WARMALLOC_TEST_SOURCES") or run(ROOT / "scripts/fetch-test-sources").splitlines()[0])


@pytest.fixture
def git_url(tmp_path):
    """The working tree, committed to a repository of its own."""
    run("git", "init", tmp_path / "source")
    git = ["git", f"--git-dir={tmp_path}/source/.git", f"--work-tree={ROOT}", "-c", "user.name=x", "-c", "user.email="]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    return f"git+{tmp_path.as_uri()}/source"


@pytest.fixture
def prefix(tmp_path):
    """A new environment that holds the oldest PyTorch, which is built for CUDA 12."""
    run(ROOT / "scripts/test-torch", "--install-only", WARMALLOC_TORCH_VERSIONS="2.10.0")
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    for entry in TORCH_ENVS.glob(f"torch-2.10.0-{sys.implementation.cache_tag}/lib/*/site-packages/*"):
        (packages / entry.name).symlink_to(entry)
    return tmp_path / "env"


def test_pip_installs_from_a_git_url_on_a_bare_machine_and_pytorch_trains(git_url, prefix, sources, tmp_path):
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    copies = [f"-DFETCHCONTENT_SOURCE_DIR_{path.name.upper()}={path}" for path in sources.iterdir() if path.is_dir()]
    settings = ["-Cbuild-dir=build/wheel", "-Ccmake.build-type="]
    run(*BARE_MACHINE, *pip, "install", *settings, git_url, CMAKE_ARGS=" ".join(copies), TMPDIR=tmp_path,
        CCACHE_BASEDIR=tmp_path)  # fmt: skip

    (tmp_path / "train.py").write_text(TRAIN)
    job = [prefix / "bin/warmalloc", "run", tmp_path / "train.py"]
    output = run(ROOT / "tests/standin/run", *BARE_MACHINE, *job, WARMALLOC_CACHE_DIR=tmp_path)
    assert "trained on warmalloc" in output
    assert "two CUDA runtimes" not in output

    # Without NVIDIA's wheels too, the package's own copy of the runtime serves.
    next(prefix.glob("lib/*/site-packages/nvidia")).unlink()
    code = "import warmalloc; warmalloc.allocator().allocate(1); print(open('/proc/self/maps').read())"
    assert "warmalloc/lib/cuda/libcudart.so.12" in simulate(*BARE_MACHINE, prefix / "bin/python", "-c", code)
    trace = ROOT / "bench/traces/repeating/resnet50.csv.gz"
    assert "planned" in run(*BARE_MACHINE, prefix / "bin/warmalloc", "compare", "--strategy=planned", trace, cwd=prefix)


def test_pip_refuses_to_build_a_package_that_cannot_use_a_gpu(git_url, tmp_path):
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", git_url]
    output = " ".join(run(*BARE_MACHINE, *pip_wheel, cwd=tmp_path, status=1, WARMALLOC_CUDA=12).split())
    assert "could not use a GPU. Run `pip install nvidia-cuda-runtime-cu12" in output


@pytest.mark.parametrize("static", [False, True])
def test_a_parent_with_its_own_abseil_builds_and_runs(sources, static):
    folder = ROOT / "build/parent"
    own = [f"ABSEIL_SOURCE={sources}/absl", f"WARMALLOC_SOURCE={ROOT}", "WARMALLOC_FETCH=OFF"]
    build(HERE / "parent", folder, *own, f"WARMALLOC_STATIC={static}", launcher=NO_ABSEIL)
    assert TRAINED in simulate(*NO_ABSEIL, folder / "training_loop")
    code = f"import ctypes; ctypes.CDLL('{folder}/libframework.so').free_twice()"
    assert simulate(*NO_ABSEIL, sys.executable, "-c", code).startswith("framework: ")
    needed = re.findall(r"\[(libwarmalloc.*)\]", run("readelf", "--dynamic", folder / "training_loop"))
    assert [bool(re.fullmatch(r"libwarmalloc\.so\.\d+\.\d+", name)) for name in needed] == ([] if static else [True])


def test_an_installed_static_library_serves_cmake_and_pkg_config(tmp_path):
    """Optimised as the test preset is, whose objects ccache has."""
    folder = ROOT / "build/static"
    run("cmake", "--preset=release", "-B", folder, "-DWARMALLOC_STATIC=ON", "-DWARMALLOC_BUILD_PROGRAMS=OFF", cwd=ROOT,
        CXXFLAGS="")  # fmt: skip
    run("cmake", "--build", folder)
    run("cmake", "--install", folder, "--prefix", tmp_path)
    assert [path.name for path in tmp_path.glob("lib*/libwarmalloc*")] == ["libwarmalloc.a"]

    build(HERE / "example", tmp_path / "example", f"CMAKE_PREFIX_PATH={tmp_path}")
    assert TRAINED in simulate(tmp_path / "example/training_loop")
    flags = run("pkg-config", "--cflags", "--libs", "warmalloc", PKG_CONFIG_PATH=next(tmp_path.glob("lib*/pkgconfig")))
    run("cc", ROOT / "tests/process/c_program.c", "-o", tmp_path / "c_program", *flags.split())
    simulate(tmp_path / "c_program", "planned")
