import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.model.reference.sampling import Sampler
from engine.plugin import NO_TOKEN, SamplingBatch, SamplingSpec
from support.plugins import DEVICE, ON_GPU, family, target_for


def triton_sampler(spec):
    return family("cdna3").engine_sampling(target_for("cdna3"), spec)


def sample(make, logits, filters):
    keys = torch.randint(
        -(2**31), 2**31, (len(logits), 2), dtype=torch.int32, generator=torch.Generator().manual_seed(1)
    )
    batch = SamplingBatch(torch.tensor(filters, dtype=torch.float32, device=DEVICE), keys.to(DEVICE))
    return make(SamplingSpec(vocab_size=logits.shape[1]))(logits.to(DEVICE), batch).cpu()


@pytest.mark.parametrize("filters", [(0.7, 0, 12, 1), (1.5, 0, 5, 1), (1, 0, 12, 0.8), (2, 0.2, 8, 0.9)])
def test_the_reference_draws_from_transformers_distribution(filters):
    temperature, min_p, top_k, top_p = filters
    logits, draws = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)) * 2, 4000
    scores = logits / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0]
    found = sample(Sampler, logits.expand(draws, -1), [filters] * draws).bincount(minlength=12) / draws
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


@pytest.mark.parametrize("vocab", [50, 9000, pytest.param(151936, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("spread", [0.3, 4])
def test_triton_draws_what_the_reference_draws(vocab, spread):
    filters = [(0, 0, vocab, 1), (1, 0, vocab, 1), (0.01, 0, vocab, 1), (1, 0.3, vocab, 1), (1, 1, vocab, 1)]
    filters += [(1, 0, k, 1) for k in (1, 7, 40, vocab - 1)] + [(1, 0, vocab, p) for p in (1e-6, 0.2, 0.9)]
    filters = [*filters, (0.6, 0.01, 20, 0.5)] * (10 if ON_GPU else 1)
    logits = torch.randn(len(filters), vocab, generator=torch.Generator().manual_seed(0)) * spread - 1
    logits[:, 3] = -torch.inf
    assert sample(triton_sampler, logits, filters).tolist() == sample(Sampler, logits, filters).tolist()


def test_ties_are_kept_together():
    logits = torch.randint(0, 3, (9, 300), generator=torch.Generator().manual_seed(0)).float()
    filters = [(0, 0, 300, 1), (1, 0, 2, 1), (1, 0, 300, 0.1)] * 3
    assert sample(triton_sampler, logits, filters).tolist() == sample(Sampler, logits, filters).tolist()


@pytest.mark.parametrize("make", [Sampler, triton_sampler])
@pytest.mark.parametrize("filters", [(0, 0, 300, 1), (1, 0.1, 5, 0.5)])
def test_a_row_that_is_not_numbers_fails_alone(make, filters):
    logits = torch.zeros(5, 300)
    logits[0, 299], logits[1, 0], logits[2], logits[3, 7], logits[4] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        50,
        -torch.inf,
    )
    logits[4, 200] = -3
    assert sample(make, logits, [filters] * 5).tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 7, 200]
