"""Which CUDA a wheel is built for, and what install() says if PyTorch's is another."""

import subprocess
import venv
import warnings
from pathlib import Path

import pytest

import warmalloc
from warmalloc import _loader

FIND_CUDA = Path(__file__).parents[2] / "cmake/find_cuda.py"


def check(monkeypatch, ours, driver):
    monkeypatch.setattr(_loader, "cuda_major", lambda: ours)
    monkeypatch.setattr(_loader, "_driver_major", lambda: driver)
    _loader.check_cuda_version("PyTorch", "12.8")


def test_the_same_major_version_passes_in_silence(monkeypatch):
    with warnings.catch_warnings(record=True) as caught:
        check(monkeypatch, ours=12, driver=12)
    assert not caught


@pytest.mark.parametrize(("ours", "cause"), [(None, "without CUDA"), (13, "driver supports only CUDA 12")])
def test_a_build_that_cannot_reach_the_gpu_is_refused_with_the_remedy(monkeypatch, ours, cause):
    with pytest.raises(warmalloc.UnsupportedError, match=f"{cause}.*WARMALLOC_CUDA=12 pip install"):
        check(monkeypatch, ours, driver=12)


def test_a_mix_that_can_work_gets_a_warning_with_the_remedy(monkeypatch):
    with pytest.warns(UserWarning, match="for CUDA 13 and PyTorch for CUDA 12.*WARMALLOC_CUDA=12"):
        check(monkeypatch, ours=13, driver=13)


def test_the_package_knows_its_own_version_and_the_drivers(standin):
    standin.check("""
        from warmalloc import _loader, _paths
        assert b"libcudart.so.%d" % _paths.cuda_major() in (_paths.library_dir() / "libwarmalloc.so").read_bytes()
        assert _loader._driver_major() >= 12
    """)


@pytest.mark.parametrize(
    ("torch", "chosen", "output"),
    [
        ("cuda: Optional[str] = '12.8'", "", "12"),
        ("cuda = '13.0'", "", "13"),
        ("cuda: Optional[str] = None", "", ""),
        ("cuda: Optional[str] = '12.8'", "13", "13"),
        ("", "11", "WARMALLOC_CUDA must be 12 or 13, not '11'."),
    ],
)
def test_a_build_follows_the_user_and_then_pytorch(tmp_path, torch, chosen, output):
    venv.create(tmp_path, symlinks=True)
    package = next(tmp_path.glob("lib/*/site-packages")) / "torch"
    package.mkdir()
    (package / "version.py").write_text(f"__version__ = '2.10.0'\n{torch}\nhip = None\n")
    command = [tmp_path / "bin/python", FIND_CUDA, "wanted"]
    result = subprocess.run(command, env={"WARMALLOC_CUDA": chosen}, capture_output=True, text=True)
    assert (result.stdout + result.stderr).strip() == output
