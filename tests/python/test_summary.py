"""The summary's words for given statistics. test_run.py has those of whole programs."""

import pytest

from warmalloc import Stats
from warmalloc._summary import summarise


def test_the_cost_adds_up_the_devices():
    first = Stats(handles=3, handles_mapped=1200, waits=1, stream_waits=4, driver_seconds=1.5)
    second = Stats(handles=2, handles_mapped=34, stream_waits=5, driver_seconds=0.0125, recoveries=2)
    assert summarise({0: first, 1: second})[3:] == [
        "1,512.5 ms in the driver (measured); 1,234 handles mapped, 5 held; 1 host wait, 9 stream waits; "
        "2 requests refused at first"
    ]


def test_a_priced_time_is_marked():
    assert "2.0 ms in the driver (priced)" in summarise({0: Stats(driver_seconds=0.002, driver_time_is_priced=True)})[3]


def test_calls_of_settled_steps_come_with_the_cause_on_the_device_that_made_most():
    calls = {0: 0, 1: 40, 2: 2}
    devices = {
        device: Stats(settled_driver_calls=n, driver_call_reason=f"cause {device}") for device, n in calls.items()
    }
    assert summarise(devices)[-1] == "settled steps still called the driver, 42 times; the latest cause: cause 1"


@pytest.mark.parametrize(("share", "shown"), [(1, "100.0%"), (0.9999, "99.9%"), (0.5, "50.0%")])
def test_the_plans_share_is_never_rounded_up(share, shown):
    assert f"the plan served {shown} " in summarise({0: Stats(phase="planned", plan_share=share)})[2]
