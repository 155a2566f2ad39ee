import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

from swarm_ray.models import ModelClient, ModelRequest, compute_prompt_token_bound, hub, serve_local_model
from swarm_ray.models.convert import METADATA_FILENAMES, LlamaConverter
from swarm_ray.models.hub import fetch_first_available_model, get_cache_path, select_gguf_file
from swarm_ray.models.local import resolve_local_model
from swarm_ray.schema.chat import Prompt, ToolSpec
from swarm_ray.schema.settings import ModelSpec
from swarm_ray.utils.errors import SwarmError

TINY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
requires_tiny_model = pytest.mark.skipif(
    not get_cache_path(TINY_MODEL).exists(), reason="scripts/test downloads the model"
)


@requires_tiny_model
async def test_converted_model_responds_and_requires_api_key():
    review = ToolSpec("review", "", {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]})
    question = ModelRequest("", [Prompt("What is the capital of France?")], [], {}, True)
    existing_children = set(psutil.Process().children())
    with serve_local_model(f"local:{TINY_MODEL}") as (options, environ):
        (server,) = set(psutil.Process().children()) - existing_children
        spec = ModelSpec(name=f"local:{TINY_MODEL}", **dict(options))
        client = ModelClient(environ)
        result = await client.send_request(spec, question, 12)
        review_result = await client.send_request(spec, ModelRequest("", [Prompt("Is 1 odd?")], [review], {}, True), 60)
        await client.aclose()
        unauthenticated_request = urllib.request.Request(f"{options.base_url}/chat/completions", b"{}")
        with pytest.raises(urllib.error.HTTPError, match="401") as error_info:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(unauthenticated_request)
        error_info.value.close()
        assert environ[options.api_key_env] not in str([server.cmdline(), server.environ()])
        assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
    assert "Paris" in result.reply.text
    assert result.usd == 0
    assert result.tokens.input <= compute_prompt_token_bound(question)
    assert [(call.name, list(call.arguments)) for call in review_result.reply.calls] == [("review", ["ok"])]
    assert not server.is_running()


@requires_tiny_model
def test_server_exits_with_killed_parent_and_cached_model_skips_hub():
    program = f"""
import sys
from swarm_ray.models import serve_local_model
with serve_local_model("local:{TINY_MODEL}"):
    print("huggingface_hub" in sys.modules, flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"False\n"
        (server,) = psutil.Process(parent.pid).children()
        parent.kill()
    deadline = time.monotonic() + 30
    while is_alive(server):
        assert time.monotonic() < deadline, "The server is still running 30 s after its parent was killed."
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_invalid_gguf_file_is_rejected(tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")
    with pytest.raises(SwarmError, match="could not load"), serve_local_model(f"local:{tmp_path}/bad.gguf"):
        pass


def test_unsupported_architecture_is_rejected_without_weights(tmp_path):
    for name in METADATA_FILENAMES[:3]:
        (tmp_path / name).write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(SwarmError, match="a/b-GGUF"):
        LlamaConverter(tmp_path, "a/b")


def test_gguf_selection_skips_shards_and_projectors():
    names = ["README.md", "m-F16.gguf", "mmproj-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-Q8_0.gguf"]
    assert [select_gguf_file(names, quant) for quant in ("", "f16", "Q2_K")] == ["m-Q8_0.gguf", "m-F16.gguf", None]


GGUF_SOURCE = "ggml-org/SmolLM3-3B-GGUF:Q8_0"
SAFETENSORS_SOURCE = "HuggingFaceTB/SmolLM3-3B"
HIDDEN_SIZE = 64
VOCABULARY_SIZE = 258
SPLIT_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class FakeHub:
    """Serves the file names in `repositories`, and records each repository that is listed."""

    def __init__(self):
        self.repositories = {}
        self.requested_repositories = []

    def list_files(self, repository):
        self.requested_repositories.append(repository)
        if repository not in self.repositories:
            raise OSError("403 Forbidden")
        return list(self.repositories[repository])

    def download_file(self, repository, name, local_dir):
        local_dir.mkdir(exist_ok=True)
        (local_dir / name).write_bytes(self.repositories[repository][name])
        return str(local_dir / name)


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    fake = FakeHub()
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(hub, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr("huggingface_hub.list_repo_files", fake.list_files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fake.download_file)
    return fake


def build_safetensors(layer_count):
    """Return a safetensors file with tied embeddings, in which every value in row `i` of a matrix is `i / 64`."""
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {"embed_tokens": (VOCABULARY_SIZE, HIDDEN_SIZE), "norm": (HIDDEN_SIZE,)}
    for layer in range(layer_count):
        shapes |= {f"layers.{layer}.{name}": (HIDDEN_SIZE, HIDDEN_SIZE) for name in matrices}
        shapes |= {f"layers.{layer}.{name}_layernorm": (HIDDEN_SIZE,) for name in ("input", "post_attention")}
    index, data = {}, b""
    for name, shape in shapes.items():
        values = (np.indices(shape)[0] / HIDDEN_SIZE).astype("<f4").tobytes()
        offsets = [len(data), len(data) + len(values)]
        index[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    header = json.dumps(index).encode()
    return len(header).to_bytes(8, "little") + header + data


def build_smollm3_repository(split_regex=SPLIT_REGEX, **config_overrides):
    """Return the files of a synthetic SmolLM3 model with 4 layers, keyed by name."""
    config = {
        "model_type": "smollm3",
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": HIDDEN_SIZE,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "no_rope_layers": [1, 1, 1, 0],
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "vocab_size": VOCABULARY_SIZE,
        "bos_token_id": 257,
        "eos_token_id": 257,
    }
    # Byte-level BPE keeps printable bytes, and maps the other 68 to code points from 256.
    code_points = [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]
    tokens = [*map(chr, code_points), "ab"]
    tokenizer = {
        "pre_tokenizer": {
            "pretokenizers": [{"type": "Split", "pattern": {"Regex": split_regex}}, {"type": "ByteLevel"}]
        },
        "model": {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 257, "content": "<|im_end|>", "special": True}],
    }
    return {
        "config.json": json.dumps(config | config_overrides).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": b"{}",
        "chat_template.jinja": (
            b"{{ '/no_think' if enable_thinking is defined and not enable_thinking else '/think' }}"
            b"{% for message in messages %} {{ message.content }}{% endfor %}"
        ),
        "model.safetensors": build_safetensors(layer_count=4),
    }


def fetch_smollm3() -> Path:
    return fetch_first_available_model(resolve_local_model("local:smollm3"))


def test_smollm3_prefers_published_gguf(fake_hub):
    fake_hub.repositories["ggml-org/SmolLM3-3B-GGUF"] = {"m-Q4_K_M.gguf": b"4 bits", "m-Q8_0.gguf": b"8 bits"}

    assert fetch_smollm3().read_bytes() == b"8 bits"
    assert fake_hub.requested_repositories == ["ggml-org/SmolLM3-3B-GGUF"]


def test_smollm3_falls_back_to_safetensors_and_then_uses_cache(fake_hub, capsys):
    fake_hub.repositories[SAFETENSORS_SOURCE] = build_smollm3_repository()

    assert fetch_smollm3() == get_cache_path(SAFETENSORS_SOURCE)
    assert fetch_smollm3() == get_cache_path(SAFETENSORS_SOURCE)
    assert fake_hub.requested_repositories == ["ggml-org/SmolLM3-3B-GGUF", SAFETENSORS_SOURCE]
    assert f"Falling back to {SAFETENSORS_SOURCE}" in capsys.readouterr().err


def test_failure_of_every_source_reports_each(fake_hub, capsys):
    with pytest.raises(SwarmError, match=f"{SAFETENSORS_SOURCE}.*403"):
        fetch_smollm3()

    assert GGUF_SOURCE in capsys.readouterr().err


def test_smollm3_conversion_writes_metadata_and_permutes_rotary_rows(fake_hub):
    fake_hub.repositories[SAFETENSORS_SOURCE] = build_smollm3_repository()

    reader = gguf.GGUFReader(fetch_smollm3())

    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    source_rows = {name: np.rint(tensors[f"blk.0.attn_{name}.weight"][:4, 0] * HIDDEN_SIZE).tolist() for name in "qkv"}
    assert reader.fields["general.architecture"].contents() == "smollm3"
    assert reader.fields["tokenizer.ggml.pre"].contents() == "smaug-bpe"
    assert source_rows == {"q": [0, 16, 1, 17], "k": [0, 16, 1, 17], "v": [0, 1, 2, 3]}


def test_converted_smollm3_loads_with_reasoning_disabled(fake_hub):
    fake_hub.repositories[SAFETENSORS_SOURCE] = build_smollm3_repository()

    with serve_local_model("local:smollm3") as (options, environ):
        request = urllib.request.Request(
            options.base_url.removesuffix("/v1") + "/apply-template",
            json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode(),
            {"Authorization": f"Bearer {environ[options.api_key_env]}"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            prompt = json.load(response)["prompt"]

    assert prompt == "/no_think Hello"


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"no_rope_layers": [1, 0, 1, 0]}, "NoPE"),
        ({"no_rope_layers": None, "no_rope_layer_interval": 2}, "NoPE"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"split_regex": r"\s+"}, "pre_tokenizer"),
    ],
)
def test_unsupported_smollm3_variant_is_rejected(fake_hub, overrides, expected_message):
    fake_hub.repositories[SAFETENSORS_SOURCE] = build_smollm3_repository(**overrides)

    with pytest.raises(SwarmError, match=expected_message):
        fetch_smollm3()
