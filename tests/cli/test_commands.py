import json
import re
import subprocess
import sys

import pytest

from forkwright.cli.bench.figures import Figures, Timing


def forkwright(*arguments):
    return subprocess.run([sys.executable, "-m", "forkwright", *arguments], capture_output=True, text=True)


def test_the_demo_shows_a_verdict_and_what_sharing_saved(model_name):
    output = forkwright("demo", "--model", model_name).stdout
    assert "Verdict(score=" in output
    assert int(re.search(r"Sharing saved (\d+)", output)[1]) > 300


def test_bench_reports_json():
    [row] = json.loads(forkwright("bench", "--workloads", "solo", "--no-baseline", "--json").stdout)
    assert (row["workload"], row["target"]) == ("solo", "forkwright")
    assert row["output_tokens_per_second"] * row["seconds"] == pytest.approx(128)


def test_a_mistake_gets_one_line():
    outcome = forkwright("bench", "--workloads", "nap")
    assert (outcome.returncode, len(outcome.stderr.splitlines())) == (1, 1)
    assert "'nap'" in outcome.stderr


def test_rates_count_overlapping_time_once():
    figures = Figures.of("", "", 4, [Timing(0, [1, 2, 3], 50, 3), Timing(0, [2, 3, 4], 50, 5)])
    assert (figures.prefill_tokens_per_second, figures.decode_tokens_per_second) == (50, 2)
    assert (figures.first_token_p99_ms, figures.between_tokens_p50_ms) == (2000, 1000)
