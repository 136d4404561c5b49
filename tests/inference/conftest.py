import pytest
import torch

import hotloop
from hotloop.model.config import ModelConfig
from support import build_model, logits, twin, write_model


@pytest.fixture(scope="session")
def config():
    """For the byte tokenizer, so that texts are full of broken characters."""
    return ModelConfig(layers=2, heads=2, width=16, context=48, vocabulary=257)


@pytest.fixture(scope="session")
def folder(tmp_path_factory, config):
    return write_model(tmp_path_factory.mktemp("model"), config)


@pytest.fixture(scope="session")
def model(folder):
    return hotloop.load(folder, device="cpu")


@pytest.fixture(scope="session")
def forward(config):
    """Log-probabilities after each token of one text: in float64, with no cache, packing or padding."""
    exact = build_model(twin(), config)
    return lambda ids: logits(exact, torch.tensor(ids), torch.arange(len(ids))).log_softmax(1)
