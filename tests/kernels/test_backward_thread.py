"""On a GPU, autograd has its own thread for a backward, and so for a checkpoint's forwards."""

import pytest
from support.examples import example
from support.fresh_python import run_in_fresh_python
from support.steps import step
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_on_the_requested_back_end(
    backend, device, backends_run, use_reentrant
):
    layer, x, _ = example("linear", device, norm="train")
    backends_run.clear()
    step(layer, x, forward=lambda x: checkpoint(layer, x, use_reentrant=use_reentrant))
    assert backends_run == {backend}


def test_a_request_reaches_the_backward_of_a_mock_accelerator():
    """A new process, since autograd counts its devices once."""
    found = run_in_fresh_python("""
        import json, os, threading, torch, svi_ext

        torch.utils.backend_registration._setup_privateuseone_for_python_backend("mock")
        seen = []

        class OnDevice(torch.Tensor):
            def __new__(cls):
                return cls._make_wrapper_subclass(cls, (), device="mock:0")

            @classmethod
            def __torch_dispatch__(cls, *_, **__):
                return cls()

        class Watch(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: OnDevice())

            @staticmethod
            def backward(ctx, grad):
                own_thread = threading.current_thread() is not threading.main_thread()
                seen.append([svi_ext.backend_for(torch.ones(1)), own_thread])

        def backward():
            Watch.apply(torch.ones(1, requires_grad=True)).backward(OnDevice())

        with svi_ext.use_backend("reference"):
            backward()
        backward()
        print(json.dumps(seen), flush=True)
        os._exit(0)  # the mock's thread may still be calling Python
    """)
    assert found == [["reference", False], ["cpp", True]]
