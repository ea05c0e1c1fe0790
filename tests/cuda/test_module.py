"""The installed module, and how `CudaBackend` calls it."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from support.matrices import csr

pytestmark = pytest.mark.usefixtures("nvcc")

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a lack of GPUs")


def aggregate_on_the_host(backend):
    matrix = csr(torch.arange(2), torch.zeros(1, dtype=torch.int32), torch.ones(1))
    return backend.aggregate(torch.ones(1, 4), 1, None, None, matrix)


def test_it_loads_and_names_its_build(cuda_backend):
    assert "sm_80, sm_90" in str(cuda_backend)


def test_it_shares_no_cuda_symbol_with_torchs_runtime():
    symbols = subprocess.check_output(["nm", "-D", find_spec("svi_ext._cuda").origin], text=True)
    assert [name for name in symbols.split() if "cuda" in name.lower()] == ["PyInit__cuda"]


def test_without_the_module_the_back_end_says_how_to_get_it(cuda_backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "svi_ext._cuda", None)
    with pytest.raises(ImportError, match=r"without its CUDA kernels.*SVI_EXT_CUDA=1"):
        type(cuda_backend)()


def test_a_launch_is_under_the_tensors_device_and_on_its_current_stream(cuda_backend, monkeypatch):
    events = []

    @contextmanager
    def guard(device):
        events.append(device)
        yield
        events.append("restored")

    streams = {torch.device("cpu"): SimpleNamespace(cuda_stream=2**40)}
    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    cuda_backend._module = SimpleNamespace(aggregate=lambda job, stream: events.append(stream))
    aggregate_on_the_host(cuda_backend)
    assert events == [torch.device("cpu"), 2**40, "restored"]


@without_gpu
def test_the_runtimes_errors_reach_python(cuda_backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr("svi_ext._backends.triton.TritonBackend.unsupported", lambda *_: None)
    reason = cuda_backend.unsupported(torch.device("cuda:0"))
    assert reason.startswith("its kernels (CUDA")
    assert "(cudaError" in reason
    with pytest.raises(RuntimeError, match=r"did not launch: .*\(cudaError"):
        aggregate_on_the_host(cuda_backend)
