"""Generating and scoring on the kernels, against the whole forward in plain PyTorch."""

from dataclasses import replace

import pytest
import torch

import hotloop
from hotloop.inference.options import Sampling
from hotloop.inference.request import Piece
from hotloop.inference.scoring import Passage
from hotloop.model.config import ModelConfig
from support import UNUSUAL, random_weights, write_model

pytestmark = pytest.mark.gpu

CONFIG = ModelConfig(layers=2, heads=2, width=128, context=512, vocabulary=257)


def extreme_weights():
    """As in released GPT-2: the stream nears 3,000 at position 0, scores pass 100, and logits lie near -100."""
    weights = random_weights(CONFIG)
    weights["wpe.weight"][0, 7] = 2950
    weights["h.1.attn.c_attn.weight"][:, : 2 * CONFIG.width] *= 6
    weights["wte.weight"][:, 9] += 4
    weights["ln_f.weight"][9], weights["ln_f.bias"][9] = 0, -25
    return weights


@pytest.fixture(scope="module", params=[{}, {"extreme": True}, {"weight_bits": 8}, {"unusual": True}], ids=str)
def models(request, tmp_path_factory):
    """On the kernels, and on the CPU in fp32 and in bf16."""
    options = dict(request.param)
    config = replace(CONFIG, **UNUSUAL) if options.pop("unusual", False) else CONFIG
    weights = extreme_weights() if options.pop("extreme", False) else random_weights(config)
    folder = write_model(tmp_path_factory.mktemp("model"), config, weights)
    on_cpu = (hotloop.load(folder, device="cpu", precision=each, **options) for each in ("fp32", "bf16"))
    return hotloop.load(folder, backend="kernels", slots=8, **options), *on_cpu


def logprobs(model, passages):
    return torch.cat([torch.from_numpy(scores.logprobs) for scores in model.scores(passages)])


def assert_as_close_as_pytorch(values, passages, exact_model, rounded_model):
    exact, rounded = logprobs(exact_model, passages), logprobs(rounded_model, passages)
    assert (values - exact).norm() <= 2 * (rounded - exact).norm()


@pytest.mark.parametrize("lengths", [[100], [1, 250], [5, 40, 1, 130, 77, 9, 3, 20, 60, 11, 2]], ids=len)
def test_cached_decoding_matches_the_whole_forward(models, lengths):
    model, *references = models
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]
    pieces = [[] for _ in prompts]
    sampling = Sampling(max_tokens=100, temperature=1, top_p=0.95, seed=0)
    new = model.requests(prompts, sampling, lambda index, piece: pieces[index].append(piece), top=0)
    while model.step(new):
        new = []
    made = [(prompt, whole) for prompt, whole in zip(prompts, map(Piece.joined, pieces), strict=True) if whole.tokens]
    passages = [Passage(prompt + whole.tokens, len(whole.tokens)) for prompt, whole in made]
    decoded = torch.tensor([each.logprob for _, whole in made for each in whole.likelihoods[: len(whole.tokens)]])
    assert len(decoded) >= 20
    assert_as_close_as_pytorch(decoded, passages, *references)
    assert_as_close_as_pytorch(logprobs(model, passages), passages, *references)


def test_a_seed_repeats_its_text(models):
    first, again, other = (models[0].generate(["a", "b"], max_tokens=30, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_plain_pytorch_generates_without_cudnn(tmp_path):
    model = hotloop.load(write_model(tmp_path, CONFIG, random_weights(CONFIG)), backend="torch", slots=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        model.generate("abc", max_tokens=3, temperature=0)
    called = [event.key for event in profiler.key_averages() if "attention" in event.key]
    assert called and not any("cudnn" in name for name in called)
