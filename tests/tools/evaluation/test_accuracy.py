import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tiny_model import POSITIONS, VOCABULARY, tiny_model

from lineal.tools.evaluation.accuracy import measure_accuracy


@pytest.fixture
def original():
    return tiny_model()


@pytest.fixture
def changed(original):
    model = copy.deepcopy(original)
    model.model.layers[0].mlp.up_proj.weight.data *= 1.5
    return model


@pytest.fixture
def windows():
    return [torch.randint(VOCABULARY, (length,)) for length in (POSITIONS, 20)]


@torch.no_grad()
def test_perplexity_and_divergence_are_means_over_all_predictions(original, changed, windows):
    accuracy = measure_accuracy(original, changed, windows)
    log_p, log_q = (
        torch.cat([model(window[None]).logits[0, :-1] for window in windows]).log_softmax(-1)
        for model in (original, changed)
    )
    targets = torch.cat([window[1:] for window in windows])
    divergence = F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    assert divergence > 0.01
    assert accuracy.kl_divergence == pytest.approx(divergence.item(), rel=1e-4)
    perplexities = [math.exp(F.nll_loss(log, targets)) for log in (log_p, log_q)]
    assert [accuracy.original_perplexity, accuracy.perplexity] == pytest.approx(perplexities, 1e-4)


def test_a_token_that_the_model_rules_out_adds_no_divergence(original):
    original.lm_head.bias = torch.nn.Parameter(torch.zeros(VOCABULARY))
    original.lm_head.bias.data[0] = -math.inf
    assert measure_accuracy(original, original, [torch.arange(1, 30)]).kl_divergence == 0
