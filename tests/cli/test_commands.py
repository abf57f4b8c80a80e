import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from forkwright.cli import app
from forkwright.cli.bench.figures import Figures, Timing


def forkwright(*arguments):
    return subprocess.run([sys.executable, "-m", "forkwright", *arguments], capture_output=True, text=True)


def test_the_demo_shows_a_verdict_and_what_sharing_saved(model_name, tmp_path):
    output = (
        CliRunner().invoke(app, ["demo", "--model", model_name, "--trace", f"{tmp_path}/out.html"]).stdout
    )
    assert "branch 2" in (tmp_path / "out.html").read_text()
    assert "Verdict(score=" in output
    assert int(re.search(r"Sharing saved (\d+)", output)[1]) > 300


@pytest.mark.parametrize("over_http", [False, True])
def test_bench_reports_json(over_http, server_url):
    target = ["--url", server_url] if over_http else ["--no-baseline"]
    [row] = json.loads(CliRunner().invoke(app, ["bench", "--workloads", "solo", "--json", *target]).stdout)
    assert row["workload"] == "solo"
    assert row["output_tokens_per_second"] * row["seconds"] == pytest.approx(128)


def test_a_mistake_gets_one_line():
    outcome = forkwright("bench", "--workloads", "nap")
    assert (outcome.returncode, len(outcome.stderr.splitlines())) == (1, 1)
    assert "'nap'" in outcome.stderr


def test_rates_count_overlapping_time_once():
    figures = Figures.of("", "", 4, [Timing(0, [1, 2, 3], 50, 3), Timing(0, [2, 3, 4], 50, 5)])
    assert (figures.prefill_tokens_per_second, figures.decode_tokens_per_second) == (50, 2)
    assert (figures.first_token_p99_ms, figures.between_tokens_p50_ms) == (2000, 1000)


def test_help_imports_nothing_heavy():
    probe = "import sys, forkwright.cli; print(*{'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).split() == []


def test_the_version_and_help_read_well():
    assert re.fullmatch(r"forkwright \d+\.\d+\.\d+\n", CliRunner().invoke(app, ["--version"]).stdout)
    assert "<bool>" not in CliRunner().invoke(app, ["serve", "--help"]).stdout
