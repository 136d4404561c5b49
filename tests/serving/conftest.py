import shutil

import openai
import pytest

import hotloop
from benchmarks.serving import serving
from hotloop.checkpoint.huggingface import write_description, write_weights
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.model.config import ModelConfig
from support import load_in_transformers, random_weights

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('System comes first.') }}{% endif %}
    {% if not message.content %}{% continue %}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content + eos_token }}{% endgeneration %}
    {% else %}
{{ message.name or message.role }}:{{ message.content | tojson }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt and tools is none %}>{% endif %}
"""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A random model over bytes, so that its texts are full of broken characters. Its context is 64."""
    path, tokenizer = tmp_path_factory.mktemp("served"), load_tokenizer("bytes", [])
    config = ModelConfig(layers=1, heads=2, width=16, context=64, vocabulary=tokenizer.size)
    write_description(path, config, tokenizer)
    write_weights(path, random_weights(config), 0)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


@pytest.fixture
def own_folder(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture(scope="session")
def model(folder):
    return hotloop.load(folder, device="cpu")


@pytest.fixture(scope="session")
def reference(folder):
    return load_in_transformers(folder)


@pytest.fixture(scope="session")
def server(folder):
    log = []
    with serving(str(folder), "--device", "cpu", "--name", "tiny", "--slots", "8", log=log.append) as server:
        yield server
    assert not log, "".join(log)


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", max_retries=0) as client:
        yield client
