import json
import signal
import time

import pytest

GiB = 1 << 30
SIX_SAMPLES = ("watch", "--d", "0.12", "--l", "0.02")


def watch(nvml, *arguments, **keywords):
    result = nvml.warmalloc(*SIX_SAMPLES, "--json", *arguments, **keywords)
    return json.loads(result.stdout), result.stderr


@pytest.mark.parametrize("fault", ["", "old_driver"])
def test_summarises_known_samples(nvml, fault):
    report, progress = watch(nvml, STANDIN_NVML=fault)
    assert (report["gpu_count"], report["driver_version"], report["interrupted"]) == (2, "580.12.34", False)
    first = report["gpus"][0]
    assert (first["name"], first["samples"], first["notes"]) == ("Stand-in A", 6, [])
    assert first["utilization_percent"] == {"mean": 40, "max": 90, "min": 10, "median": 30, "mode": 20}
    assert first["memory_bytes"] == {"mean": 4 * GiB, "peak": 9 * GiB, "total": 80 * GiB}
    assert "100%" in progress


def test_prints_the_same_as_text(nvml):
    lines = nvml.warmalloc("watch", "--duration", "0.12", "--interval", "0.02").stdout.splitlines()
    assert lines[:5] == [
        "GPUs: 2, driver 580.12.34",
        "GPU 0: Stand-in A (GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa, CUDA device 1)",
        "  samples: 6",
        "  utilisation: mean 40%, max 90%, min 10%, median 30%, mode 20%",
        "  memory: mean 4.00 GiB, peak 9.00 GiB, total 80.00 GiB",
    ]


def test_finds_cuda_devices_by_uuid(nvml):
    report, _ = watch(nvml, "--devices", "0")
    assert [(gpu["name"], gpu["index"]) for gpu in report["gpus"]] == [("Stand-in B", 1)]

    report, _ = watch(nvml, CUDA_VISIBLE_DEVICES="1")
    assert [gpu["cuda_device"] for gpu in report["gpus"]] == [None, 0]


def test_a_gpu_that_drops_out_keeps_its_samples_and_leaves_the_others_theirs(nvml):
    report, errors = watch(nvml, STANDIN_NVML="lost", status=1)
    lost, kept = report["gpus"]
    assert (lost["lost"], lost["samples"], lost["utilization_percent"]["mean"]) == (True, 2, 50)
    assert (kept["lost"], kept["samples"], kept["memory_bytes"]["peak"]) == (False, 6, 7 * GiB)
    assert "Stand-in A" in errors
    assert "dropped out" in errors


def test_names_a_gpu_that_was_never_reachable(nvml):
    report, errors = watch(nvml, STANDIN_NVML="unreachable", status=1)
    assert [gpu["name"] for gpu in report["gpus"]] == ["Stand-in B"]
    assert "GPU 0 cannot be reached" in errors


def test_an_unsupported_field_is_not_reported_as_zero(nvml):
    gpu = watch(nvml, STANDIN_NVML="unsupported")[0]["gpus"][1]
    assert gpu["utilization_percent"] is None
    assert gpu["memory_bytes"]["peak"] == 7 * GiB
    assert gpu["notes"] == ["utilisation: not supported by this card"]


def test_a_failed_sample_is_left_out(nvml):
    gpu = watch(nvml, STANDIN_NVML="flaky")[0]["gpus"][1]
    assert gpu["utilization_percent"]["min"] == 99
    assert gpu["notes"] == ["utilisation: NVML: Timeout in 1 of 6 samples"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_prints_what_it_has(nvml, stop):
    process = nvml.start("-m", "warmalloc", "watch", "--d", "200", "--l", "0.01", "--json")
    while process.poll() is None and not (nvml.folder / "sampled").exists():
        time.sleep(0.01)
    process.send_signal(stop)
    report = json.loads(nvml.finish(process).stdout)
    assert report["interrupted"]
    assert report["gpus"][0]["utilization_percent"]["max"] == 90


@pytest.mark.parametrize(
    ("arguments", "fault", "status", "message"),
    [
        (["--d", "1", "--l", "5"], "", 1, "the interval (5 s) is longer than the duration (1 s)"),
        (["--l", "0"], "", 2, "seconds above 0"),
        (["--d", "nan"], "", 2, "seconds above 0"),
        (["--devices", "7"], "", 1, "no CUDA device 7"),
        ([], "no_driver", 1, "no working NVIDIA driver"),
        ([], "no_gpus", 1, "has no usable GPU"),
    ],
)
def test_says_what_is_wrong(nvml, arguments, fault, status, message):
    result = nvml.warmalloc("watch", *arguments, STANDIN_NVML=fault, status=status)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
