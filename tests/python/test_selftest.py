"""`warmalloc selftest` on the stand-in. tests/gpu has the checks of the program itself."""

import pytest

ONE_STRATEGY = ("selftest", "--strategy", "auto_growth")


def test_it_checks_the_chosen_gpu_and_measures_costs(standin):
    output = standin.warmalloc(*ONE_STRATEGY, "--device", 1, NULLGPU_DEVICES=2, NULLGPU_COPY_LIMIT_BYTES=1e9).stdout
    assert output.startswith("GPU 1: ")
    assert "pass  auto_growth        a graph" in output
    assert "planned" not in output
    for cost in ("cuMemMap", "cudaMallocAsync", "warmalloc auto_growth"):
        assert f"\n{cost} " in output


def test_it_fails_and_gives_no_costs_where_no_data_moves(standin):
    output = standin.warmalloc(*ONE_STRATEGY, status=1, NULLGPU_COPY_LIMIT_BYTES=0).stdout
    assert "\n0 passed" in output
    assert "microseconds" not in output


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("--device=first", "takes a number"), ("--device=7", "no GPU 7"), ("--strategy=best", "no strategy 'best'")],
)
def test_a_bad_argument_is_named(standin, option, complaint):
    assert complaint in standin.warmalloc("selftest", option, status=2).stderr
