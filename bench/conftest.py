"""Runs contests under pytest-benchmark, prints them, and saves them as data with `--results`."""

import json
import platform
from contextlib import ExitStack
from pathlib import Path

import cpuinfo
import pytest
import torch
import torch_geometric

import svi_ext
from svi_ext import _backends
from svi_ext._benchmark.contest import Contestant, differences

RESULTS_FORMAT_VERSION = 1
_contests = {}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the contestants run")
    parser.addoption("--rounds", type=int, default=5, help="timed rounds of each contestant")
    parser.addoption("--results", type=Path, help="a JSON file to add the results to")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def contest(request, benchmark, device):
    """Times `entries`, {name: builder or (builder, environment)}, in turn. The first is ours.

    `agree` lists pairs of names whose first steps must match within `tolerance(tensor name)`.
    """

    def run(entries, inputs, *, agree, tolerance, threads=None):
        threads = threads or torch.get_num_threads()
        with ExitStack() as stack:
            field = {}
            for name, entry in entries.items():
                build, environment = entry if isinstance(entry, tuple) else (entry, None)
                field[name] = stack.enter_context(
                    Contestant(
                        name, build, inputs, device=device, threads=threads, environment=environment
                    )
                )
            largest = 0.0
            for name, other in agree:
                for tensor, error in differences(field[name].first, field[other].first).items():
                    assert error <= tolerance(tensor), f"{name} and {other} differ in {tensor}"
                    largest = max(largest, error)
            for contestant in field.values():
                contestant.first = None
                contestant.warm_up()

            ours, *peers = field.values()

            def time_peers():
                for peer in peers:
                    peer.settle()
                    peer.time_round()
                ours.settle()

            rounds = request.config.getoption("--rounds")
            benchmark.pedantic(ours.time_round, setup=time_peers, rounds=rounds)
        result = {
            "threads": threads,
            "largest_difference": largest,
            "contestants": {name: contestant.summary() for name, contestant in field.items()},
        }
        benchmark.extra_info.update(result, calls_in_a_round=ours.calls)
        _contests[request.node.name.removeprefix("test_")] = result

    return run


def _machine(device):
    return {
        "processor": cpuinfo.get_cpu_info()["brand_raw"],
        "instruction_set": _backends.instruction_set(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "backend": svi_ext.backend_for(torch.empty(1, device=device)),
        "python": platform.python_version(),
        "svi_ext": svi_ext.__version__,
        "torch": torch.__version__,
        "torch_geometric": torch_geometric.__version__,
    }


def pytest_terminal_summary(terminalreporter, config):
    for title, result in _contests.items():
        terminalreporter.section(f"{title}, {result['threads']} threads", "-")
        ours = next(iter(result["contestants"].values()))["seconds"]
        for name, row in result["contestants"].items():
            low, median, high = (1e3 * row[f"{k}seconds"] for k in ("min_", "", "max_"))
            memory = "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:7.0f} MB"
            terminalreporter.line(
                f"{name:32} {median:10.3f} ms  ({low:.3f} to {high:.3f})".ljust(74)
                + f"{row['seconds'] / ours:6.2f}x {memory}  set-up {row['setup_seconds']:.2f} s"
            )
    path = config.getoption("--results")
    if path and _contests:
        machine = _machine(torch.device(config.getoption("--device")))
        saved = {"format_version": RESULTS_FORMAT_VERSION, "machine": machine, "contests": {}}
        # A partial run updates its own contests, but never mixes machines or versions.
        if path.exists() and (earlier := json.loads(path.read_text()))["machine"] == machine:
            saved["contests"] = earlier["contests"]
        saved["contests"] |= _contests
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(saved, indent=1) + "\n")
