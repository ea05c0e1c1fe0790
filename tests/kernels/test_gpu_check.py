"""`make gpu-check`: its verdicts and its clock, with small programs standing in for the stages."""

import json
import re
import sys

import gpu_check
import pytest
import torch


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command with these Python sources as stages; returns its status and its stages."""
    machine = {"gpu": "a mock card", "torch": "0", "triton": "0"}
    monkeypatch.setattr(gpu_check, "WORK", tmp_path)
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(gpu_check, "find_obstacle", lambda stages: None)
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: machine)

    def check(*arguments, **sources):
        sources = {"build": "", "tests": reports("tests"), **sources}
        sources.setdefault("benchmarks", reports("benchmarks"))
        monkeypatch.setattr(gpu_check, "command", lambda s, *_: [sys.executable, "-c", sources[s]])
        status = gpu_check.main(arguments)
        summary = json.loads((tmp_path / "results/summary.json").read_text())
        assert (summary["format_version"], summary["machine"]) == (1, machine)
        return status, summary["stages"]

    return check


def reports(stage, *children, status=0):
    cases = "".join(f"<testcase name='a'>{child}</testcase>" for child in children or [""])
    return f"open('{stage}.xml', 'w').write({f'<all>{cases}</all>'!r}); raise SystemExit({status})"


def outcomes(stages):
    return [row["outcome"] for row in stages.values()]


def test_a_pass(check):
    status, stages = check(tests=reports("tests", "", "<skipped/>", ""))
    assert (status, outcomes(stages)) == (0, ["passed"] * 3)
    assert [stages["tests"][count] for count in ("passed", "failed", "skipped")] == [2, 0, 1]


@pytest.mark.parametrize(
    "tests",
    [reports("tests", "", "<failure/>", status=1), reports("tests", "<skipped/>"), ""],
    ids=["a failure", "only skips", "no report"],
)
def test_tests_that_fail_or_never_ran_fail_it_and_the_benchmarks_still_run(check, tests, tmp_path):
    check()  # what an earlier run left must not count
    (tmp_path / "results/benchmarks.json").touch()
    status, stages = check(tests=tests)
    assert status == "gpu-check did not pass: tests failed"
    assert outcomes(stages) == ["passed", "failed", "passed"]
    assert not (tmp_path / "results/benchmarks.json").exists()


def test_a_failed_build_shows_its_log_and_ends_it(check, capsys):
    status, stages = check(build="raise SystemExit('no compiler')")
    assert (status, outcomes(stages)) == ("gpu-check did not pass: build failed", ["failed"])
    assert "no compiler" in capsys.readouterr().out


def test_a_stage_that_hangs_is_ended(check):
    hangs = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    status, stages = check("--minutes=0.01", build=hangs)
    assert outcomes(stages) == ["out of time"]
    assert "raise --minutes" in status


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "it needs an NVIDIA GPU, and torch" in gpu_check.main([])


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_check, "NEEDED", {"absent_module": "absent-package"})
    assert "lacks absent-package" in gpu_check.main([])
    monkeypatch.setattr(gpu_check, "NEEDED", {})
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDACXX", raising=False)
    assert "needs nvcc and compute-sanitizer" in gpu_check.main(["--stages=memcheck"])


def test_the_selections_name_tests_that_exist(pytestconfig):
    files = [*pytestconfig.rootpath.glob("tests/*/*.py"), *pytestconfig.rootpath.glob("bench/*.py")]
    known = " ".join(f"def {file.name} {file.read_text()}" for file in files)
    chosen = f"{gpu_check.GPU_TESTS} {gpu_check.TESTS} {gpu_check.BENCHMARKS} {gpu_check.SANITIZED}"
    assert [name for name in re.findall(r"test_\w+", chosen) if f"def {name}" not in known] == []
