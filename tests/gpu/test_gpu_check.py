"""`make gpu-check`, rehearsed on the CPU so that no GPU time goes on typos."""

import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_check.py"


def check(out, *flags, **env):
    status = subprocess.run(
        [sys.executable, SCRIPT, "--rehearse", "--out", out, *flags], env=os.environ | env, check=False
    )
    return status.returncode, (out / "report.md").read_text()


def test_the_whole_check_runs_at_toy_size(tmp_path):
    status, report = check(tmp_path)
    assert status == 0, report + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert report.count("| passed |") == 13
    for engine in "one-stage", "two-stages", "awq-stage", "transformers":
        assert re.search(rf"\| {engine} \| [1-9].* of bandwidth.* of matmul rate", report)


def test_a_failed_part_does_not_hide_the_others(tmp_path):
    status, report = check(tmp_path, "--only", "card", "one-stage", "transformers", STAGEWISE_SPLIT="nonsense")
    assert status == 1
    assert "| one-stage | FAILED |" in report
    assert re.search(r"\| transformers \| [1-9]", report)
