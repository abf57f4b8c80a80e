"""Programs on a model with recurrent layers compute hardly more tokens than on one without."""

import pytest

import forkwright as fw
from tests.puppet import puppet_runtime

LINE = "The sea is blue today.\nObservation: it is also deep."


@pytest.fixture(scope="module")
def runtimes(tokenizer, tmp_path_factory):
    folder, opening = tmp_path_factory.mktemp("hybrid"), "<|im_start|>assistant\n"
    with (
        puppet_runtime(tokenizer, folder, opening) as dense,
        puppet_runtime(tokenizer, folder, opening, states=16) as hybrid,
    ):
        yield dense, hybrid


@fw.program
def branches_one_at_a_time(s, document):
    with s.user():
        s += document
        branches = s.fork(3)
    for number, branch in enumerate(branches):
        branch += f" Question {number}?"
        branch += fw.assistant(fw.gen("answer"))
        branch["answer"]


@fw.program
def requests_under_one_system_prompt(s, document):
    s += fw.system(document)
    s += fw.user("Describe the sea.")
    s += fw.gen("answer")


@fw.program
def another_request_under_it(s, document):
    s += fw.system(document)
    s += fw.user("And the sky?")
    s += fw.gen("answer")


@fw.program
def turns_cut_by_a_stop_string(s, document):
    s += fw.user(document)
    for _ in range(3):
        s += fw.assistant(fw.gen(stop="\nObservation:"))
        s += fw.user("Go on.")
    s += fw.gen("answer")


@fw.program
def many_options(s, document):
    s += fw.user(document)
    s += fw.assistant(fw.select("label", [f"{a} {b} {c}" for a in "xyz" for b in "uvw" for c in "rst"]))
    s += fw.user("Why?")
    s += fw.gen("answer")


@pytest.mark.parametrize(
    ("start", "programs", "most_recomputed"),
    [
        (0, [branches_one_at_a_time], 8),
        (100, [requests_under_one_system_prompt, another_request_under_it], 8),
        (200, [turns_cut_by_a_stop_string], 8),
        (300, [many_options], 27),
    ],
)
def test_what_is_recomputed(runtimes, prose, start, programs, most_recomputed):
    def computed(runtime):
        runtime.say(LINE)
        return sum(runtime.run(program(prose(300, start))).usage.computed_tokens for program in programs)

    dense, hybrid = map(computed, runtimes)
    assert dense > 300
    assert hybrid - dense <= most_recomputed
