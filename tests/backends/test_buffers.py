"""The pool behind large CPU results."""

import io
import random
import sys
import time
import weakref

import pytest
import torch

from svi_ext._backends import buffers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pool is for Linux")

MB = 1 << 20


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(buffers, "_pool", buffers._Pool())
    return buffers._pool


def test_memory_is_reused_only_once_every_view_is_gone():
    first = buffers.empty(torch.float32, 1024, 1024).fill_(1)
    address, view = first.data_ptr(), first[5].numpy()
    del first
    second = buffers.empty(torch.float32, 1024, 1024).fill_(2)
    assert second.data_ptr() != address
    assert (view == 1).all()
    del view
    assert buffers.empty(torch.bfloat16, 2048, 1024).data_ptr() == address


def test_live_results_never_overlap_and_the_pool_stays_bounded(pool):
    choose, live, peak = random.Random(0), {}, 0
    for tag in range(200):
        if live and choose.random() < 0.5:
            old = choose.choice(list(live))
            assert (live.pop(old)[:: MB // 4] == old).all()
        live[tag] = buffers.empty(torch.uint8, choose.choice([2, 4, 10]) * MB)
        live[tag][:: MB // 4] = tag
        used = sum(map(len, live.values()))
        peak = max(peak, used)
        assert used + sum(map(len, pool._idle)) <= 1.1 * peak
        if len(live) > 6:
            live.clear()


def test_idle_memory_goes_back_to_the_system_and_live_memory_stays(pool, monkeypatch):
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(buffers, "_QUIET_SECONDS", 0.01)
    for _ in range(2):  # the watcher ends with the last block, and starts again
        live, view = buffers.empty(torch.uint8, 2 * MB).fill_(7), pool.lease(4 * MB)
        block = weakref.ref(view.obj)
        del view
        wait_for(lambda block=block: block() is None)
        assert (live == 7).all()
        del live
        wait_for(lambda: not pool._is_watched)


def test_a_pooled_result_is_an_ordinary_tensor():
    result, stored = buffers.empty(torch.float32, 700, 500).normal_(), io.BytesIO()
    assert result._base is None
    torch.save(result, stored)
    stored.seek(0)
    assert torch.equal(torch.load(stored), result)
    assert torch.equal(result.clone(), result.share_memory_())


def test_an_impossible_size_is_an_error_that_leaves_the_pool_usable():
    with pytest.raises(torch.OutOfMemoryError, match="can't allocate"):
        buffers.empty(torch.float32, 1 << 30, 1 << 30)
    assert buffers.empty(torch.float32, MB).fill_(3).sum() == 3 * MB
