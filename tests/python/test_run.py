"""`warmalloc run`, with a mock of torch. tests/torch runs it with the real one."""

import textwrap
import zipapp

import pytest

SHOW_START = """
import atexit, pickle, sys
class Local: ...
atexit.register(lambda: print(pickle.loads(pickle.dumps(Local())).__class__, sys.argv))
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), sorted(globals()))
print(sys.argv, sys.path)
"""

# Takes the place of warmalloc.torch in every interpreter, children too.
SITE_CUSTOMIZE = """
import os, sys, types
def install():
    import torch, warmalloc
    if torch.refusal:
        raise warmalloc.UnsupportedError(torch.refusal)
    torch.installs.append(os.environ.get("SET_BY_SCRIPT"))
sys.modules["warmalloc.torch"] = types.SimpleNamespace(install=install)
"""


def write(python, name, code):
    path = python.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(code))


@pytest.fixture
def mocked(simulator):
    write(simulator, "site/torch/__init__.py", "import os; installs = []; refusal = os.environ.get('REFUSAL')")
    write(simulator, "site/torch/nn.py", "")
    write(simulator, "site/sitecustomize.py", SITE_CUSTOMIZE)
    simulator.add_to_path(simulator.folder / "site")
    return simulator


@pytest.mark.parametrize("program", ["job/show.py", "./link.py", "-m job.show", "-m job", "job", "job.pyz"])
def test_the_program_starts_as_under_python(python, program):
    write(python, "job/show.py", SHOW_START)
    write(python, "job/__main__.py", SHOW_START)
    (python.folder / "link.py").symlink_to("job/show.py")
    zipapp.create_archive(python.folder / "job")
    words = [*program.split(), "-m", "--quiet", "--", "--t", "-h", "two words"]
    assert python.warmalloc("run", *words).stdout == python.run(*words).stdout


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("import sys; sys.exit(3)", 3),
        ("import sys; sys.exit('a message')", 1),
        ("def f(): 1 / 0\nf()", 1),
        ("import warmalloc; raise warmalloc.Error('mine')", 1),
        ("def broken(:", 1),
    ],
)
def test_a_failure_looks_as_under_python(python, code, status):
    write(python, "fail.py", code)
    expected = python.run("fail.py", status=status).stderr
    assert python.warmalloc("run", "--quiet", "fail.py", status=status).stderr == expected


def test_installs_once_when_the_script_imports_torch(mocked):
    code = """
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch").origin and "torch" not in sys.modules
        os.environ["SET_BY_SCRIPT"] = "first"
        import torch.nn
        print(torch.installs, type(torch.__loader__).__name__)
    """
    write(mocked, "train.py", code)
    assert mocked.warmalloc("run", "train.py").stdout == "['first'] SourceFileLoader\n"


def test_a_refusal_stops_even_a_script_that_catches_errors(mocked):
    write(mocked, "train.py", "try:\n    import torch\nexcept Exception:\n    pass\nprint('trained')")
    result = mocked.warmalloc("run", "-q", "train.py", REFUSAL="too old", status=1)
    assert (result.stdout, result.stderr) == ("", "warmalloc: too old\n")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_follows_multiprocessing_into_fresh_interpreters(mocked, method):
    code = f"""
        import multiprocessing, torch
        def work():
            print(len(torch.installs))
        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=work)
            child.start()
            child.join()
    """
    write(mocked, "train.py", code)
    result = mocked.warmalloc("run", "train.py")
    assert (result.stdout, len(result.stderr.splitlines())) == ("1\n", 3)


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_child_gives_its_summary_and_completes_its_trace(simulator, method):
    code = f"""
        import concurrent.futures, multiprocessing, threading, warmalloc
        if __name__ != "__main__":
            warmalloc.allocator()
        def work():
            global idle_pool
            idle_pool = concurrent.futures.ThreadPoolExecutor()
            idle_pool.submit(int)
            threading.Timer(0.1, warmalloc.allocator().allocate, [1 << 30]).start()
        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=work)
            child.start()
            child.join()
    """
    write(simulator, "train.py", code)
    result = simulator.warmalloc("run", "train.py", FLAGS_warmalloc_trace="job.csv")
    assert result.stderr.count("peak allocated 1.00 GiB") == 1
    replayed = simulator.warmalloc("compare", "job.csv")
    assert "1.00 GiB" in replayed.stdout
    assert "cut short" not in replayed.stderr


def test_ends_with_three_lines_after_threads_and_a_failure(simulator):
    code = """
        import threading, warmalloc
        warmalloc.allocator(0).allocate(1 << 30)
        threading.Timer(0.1, warmalloc.allocator(1).allocate, [1 << 30]).start()
        raise SystemExit(7)
    """
    write(simulator, "train.py", code)
    result = simulator.warmalloc("run", "train.py", status=7, RANK=2, FLAGS_warmalloc_strategy="auto_growth")
    assert result.stderr.splitlines() == [
        "warmalloc[rank 2]: auto_growth on devices 0, 1: 2 allocations, 2 driver calls",
        "warmalloc[rank 2]: peak allocated 2.00 GiB, peak reserved 2.00 GiB (1.000 times)",
        "warmalloc[rank 2]: warmup was never ended with warmalloc.set_warmup(False)",
    ]


def test_the_summary_tells_of_the_plan(simulator):
    code = """
        import warmalloc
        allocator = warmalloc.allocator()
        for step in range(50):
            for address in [allocator.allocate(size << 20) for size in range(2, 42)]:
                allocator.deallocate(address)
    """
    write(simulator, "train.py", code)
    assert "the plan served 100.0%" in simulator.warmalloc("run", "train.py").stderr


def test_says_when_it_was_not_used(python):
    write(python, "plain.py", "")
    assert "not used: the program did not import torch" in python.warmalloc("run", "plain.py").stderr


def test_sizes_host_threads_only_when_asked(python):
    write(python, "threads.py", "import os; print(os.environ.get('MKL_NUM_THREADS'))")
    assert python.warmalloc("run", "--trainer-count", "5000", "threads.py").stdout == "1\n"
    assert python.warmalloc("run", "threads.py").stdout == "None\n"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "name what to run"),
        (["absent.py"], 1, "cannot open absent.py"),
        (["-m", "absent"], 1, "No module named absent"),
        (["--trainer-count", "0", "x.py"], 2, "at least 1"),
    ],
)
def test_says_what_is_wrong(python, words, status, message):
    errors = python.warmalloc("run", *words, status=status).stderr
    assert message in errors
    assert "Traceback" not in errors
