"""The ways in which a rank can run an exchange, with a stand-in for symmetric memory on the CPU."""

import contextlib
import os
import tempfile
import time
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from lineal import kernels
from lineal.parallel import choice, symmetric

ROUTES = ("distributed", "symmetric", "signalled")
"""The last is symmetric memory that feeds one kernel, as on Hopper."""


class SharedMemory:
    """The part of torch's handle that the transport uses, on files that every rank maps."""

    dawdle = 0.0
    """Seconds for which this rank sleeps after each barrier."""

    def __init__(self, size, group):
        self.group, paths = group, [None] * group.size()
        with tempfile.NamedTemporaryFile() as file:
            os.truncate(file.name, size)
            dist.all_gather_object(paths, file.name, group)
            self.buffers = [torch.from_file(p, True, size, dtype=torch.uint8) for p in paths]
            self.buffers[group.rank()].fill_(0xFF)  # NaN in every format.
            dist.barrier(group)

    def get_buffer(self, rank, shape, dtype):
        return self.buffers[rank].view(dtype).view(shape)

    def barrier(self, timeout_ms):
        assert timeout_ms > 0, "torch's barrier takes 0 for no limit"
        dist.barrier(self.group, async_op=True).wait(timedelta(milliseconds=timeout_ms))
        time.sleep(self.dawdle)


def _rendezvous(size, group, device):
    handle = SharedMemory(size, group)
    return handle.buffers[group.rank()], handle


def _announce(signals, index):
    signals[index] = 1


@contextlib.contextmanager
def taking(route, me):
    """Gives the `transport` argument for this route."""
    with contextlib.ExitStack() as stack:
        if route != "distributed" and me.device.type == "cpu":
            stack.enter_context(mock.patch.object(choice, "symmetric_obstacle", lambda _: None))
            stack.enter_context(mock.patch.object(symmetric, "rendezvous", _rendezvous))
            stack.enter_context(mock.patch.object(symmetric, "announce", _announce))
            feeds = mock.Mock(return_value=route == "signalled")
            stack.enter_context(mock.patch.object(kernels, "overlaps_signals", feeds, create=True))
        yield "distributed" if route == "distributed" else "symmetric"


@contextlib.contextmanager
def counting(owner, name):
    """Gives a mock that records the calls of a function, which still runs."""
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        yield calls


def assert_near(got, expected, share):
    """Each row is within `share` of its norm, give or take the typical row's."""
    assert got.shape == expected.shape
    got, expected = (x.detach().double().cpu() for x in (got, expected))
    norms = expected.norm(dim=-1)
    error, bound = (got - expected).norm(dim=-1), share * (norms + norms.mean()) / 2
    assert (error <= bound).all(), f"the worst row has {(error / bound).max():.2f} of its bound"
