"""Layers inside CUDA graphs."""

import contextlib

import pytest
import torch
from support import (
    assert_all,
    assert_same_bits,
    every_format,
    every_kernel,
    ones,
    ones_layer,
    varied,
    varied_layer,
)

import lineal

pytestmark = pytest.mark.gpu


def captured(function):
    """A graph of `function`, and its result. The warm-up runs on the stream of the capture."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


@every_format
@every_kernel
def test_a_replay_sees_a_new_weight_whatever_reuse_was_promised(format, rows, device):
    x = ones(rows, 128, device=device)
    for flag, scoped in ((None, False), (False, False), (None, True)):
        layer = ones_layer(format, device).requires_grad_(False)
        with lineal.reuse_weights(layer) if scoped else contextlib.nullcontext():
            graph, y = captured(lambda layer=layer, flag=flag: layer(x, flag))
        graph.replay()
        assert_all(y, 128)
        layer.weight.data.fill_(2)
        graph.replay()
        assert_all(y, 256)


@every_format
@every_kernel
def test_two_captured_microbatches_add_their_gradients(format, rows, device):
    layer, x = ones_layer(format, device), ones(rows, 128, device=device).requires_grad_()
    dy = torch.ones_like(x)

    def step():
        layer.weight.grad = x.grad = None
        for is_first in (True, False):
            layer(x, is_first_microbatch=is_first).backward(dy)

    graph, _ = captured(step)
    for value in (1, 2):
        layer.weight.data.fill_(value)
        graph.replay()
        assert_all(layer.weight.grad, 2 * rows)
        assert_all(x.grad, 256 * value)


@every_format
@every_kernel
def test_a_frozen_layer_replays_on_new_input_and_a_loaded_weight(format, rows, device):
    layer, other = (lineal.freeze(varied_layer(format, device)) for _ in range(2))
    x = varied(rows, 128, device=device)
    with torch.no_grad():
        graph, y = captured(lambda: layer(x))
        x.copy_(varied(rows, 128, device=device))
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert_same_bits(y, other(x))


@every_kernel
def test_each_replay_chooses_its_own_mxfp8_path(rows, device):
    layer, x = ones_layer("mxfp8", device).requires_grad_(False), ones(rows, 128, device=device)
    layer.weight[:, 0] = 0
    graph, y = captured(lambda: layer(x))
    for first, expected in ((1, 127), (2**20, 96), (1, 127)):
        x[0, 0] = first
        graph.replay()
        assert_all(y[0], expected)
