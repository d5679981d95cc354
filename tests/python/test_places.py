"""Which calls of a stack stand for a block."""

import json
from pathlib import Path

from warmalloc.torch._places import Call, describe

PACKAGES = "/env/lib/python3/site-packages"
IN_TORCH = Call(f"{PACKAGES}/torch/nn/linear.py", 1, "forward")
IN_MODEL = Call(f"{PACKAGES}/transformers/llama.py", 2, "attend")
IN_TRAINER = Call(f"{PACKAGES}/transformers/trainer.py", 3, "train")


def lines(*calls):
    return describe(calls, f"{PACKAGES}/torch").splitlines()


def test_the_users_line_comes_first_with_the_librarys_beside_it():
    own = Call(str(Path.cwd() / "train.py"), 4, "step")
    assert lines(IN_TORCH, IN_MODEL, IN_TRAINER, own, IN_TRAINER, Call("/job/main.py", 5, "<module>")) == [
        "train.py:4 in step, through transformers/llama.py:2 in attend",
        "/job/main.py:5 in <module>",
    ]


def test_an_installed_program_shows_its_own_lines():
    runners = [Call(json.__file__, 6, "load"), Call("<frozen runpy>", 7, "run")]
    assert lines(IN_TORCH, IN_MODEL, *runners) == ["transformers/llama.py:2 in attend"]
    assert lines(IN_TORCH, *runners) == []


def test_a_comprehension_is_one_line_with_its_function():
    assert lines(Call("a.py", 1, "<listcomp>"), Call("a.py", 1, "keep")) == ["a.py:1 in keep"]


def test_a_deep_stack_is_cut_short():
    assert lines(*(Call("a.py", line, "f") for line in range(99))) == [f"a.py:{line} in f" for line in range(3)]
