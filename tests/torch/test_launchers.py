"""Every worker gets warmalloc, whoever starts it."""

import json
import socket
import sys
from pathlib import Path

import pytest
from torch_support import PROGRAMS, python

BIN = Path(sys.executable).parent
RUN = ["-m", "warmalloc", "run"]
WORKER = PROGRAMS / "worker.py"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(port):
    return [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def check_both_ranks(folder, result):
    for rank in range(2):
        assert json.loads((folder / f"{rank}.json").read_text()) == ["warmalloc", True]
        assert f"rank {rank}]: planned on device {rank}:" in result.stderr
    assert "not used" not in result.stderr


def test_torchrun(tmp_path, port):
    check_both_ranks(tmp_path, python(*RUN, *torchrun(port), WORKER, "plain", tmp_path))


def test_torchrun_with_the_variable_alone(tmp_path, port):
    check_both_ranks(tmp_path, python(*torchrun(port), WORKER, "plain", tmp_path, WARMALLOC_ENABLE="1"))


def test_accelerate(tmp_path, port):
    launch = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    check_both_ranks(tmp_path, python(*RUN, *launch, WORKER, "plain", tmp_path, HF_HOME=str(tmp_path)))


def test_lightning_which_starts_rank_1_itself(tmp_path, port):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    check_both_ranks(tmp_path, python(*RUN, WORKER, "lightning", tmp_path, **rendezvous))


def test_a_shell_script_that_turns_autoloading_off_or_sets_its_own_pythonpath(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(f"""#!/bin/sh
        LOCAL_RANK=0 TORCH_DEVICE_BACKEND_AUTOLOAD=0 {sys.executable} {WORKER} plain "$1" &
        LOCAL_RANK=1 PYTHONPATH=${{PYTHONPATH#*:}} {sys.executable} {WORKER} plain "$1"
        wait
        exit 5
    """)
    script.chmod(0o755)
    check_both_ranks(tmp_path, python(*RUN, script, tmp_path, status=5))


def test_a_failed_install_stops_the_program_and_is_given_as_the_cause(tmp_path):
    without_compiler = {"CXX": "absent-compiler", "WARMALLOC_CACHE_DIR": str(tmp_path)}
    errors = python(*RUN, WORKER, "plain", tmp_path, status=1, LOCAL_RANK="0", **without_compiler).stderr
    assert "not used: it could not be installed: the PyTorch plug-in is compiled on first use, but CXX" in errors
    assert not (tmp_path / "0.json").exists()
