"""vLLM's NIXL connectors, between a prefill engine and a decode engine."""

import json
import math
import random

import pytest
from evidence import eventually
from other_process import in_other_process

BLOCK_TOKENS = 32
LAYERS, KV_HEADS, HEAD_SIZE = 4, 2, 64
BLOCK_BYTES = BLOCK_TOKENS * LAYERS * KV_HEADS * HEAD_SIZE * 2 * 2
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 4 * HEAD_SIZE,
    "max_position_embeddings": 1024,
    "num_attention_heads": 4,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": 32000,
}
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Otherwise vLLM finds that Triton has no device, and refuses to start.
    "CUDA_VISIBLE_DEVICES": "",
}


def start_engine(*arguments):
    from vllm_engine import Engine

    return Engine(*arguments)


@pytest.fixture(
    scope="module",
    params=[("NixlConnector", "read"), ("NixlPushConnector", "written")],
    ids=["pull", "push"],
)
def engines(request, tmp_path_factory):
    connector, counted_as = request.param
    model = tmp_path_factory.mktemp("model")
    (model / "config.json").write_text(json.dumps(MODEL))
    common = (start_engine, str(model), BLOCK_TOKENS, connector)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with (
            in_other_process(*common, "kv_producer", 5600) as prefill,
            in_other_process(*common, "kv_consumer", 5601) as decode,
        ):
            yield prefill, decode, counted_as
            decode.shutdown()
            prefill.shutdown()


def generate(engine, requests, max_tokens, beside=None):
    for name, (prompt, transfer) in requests.items():
        engine.submit(name, prompt, max_tokens, transfer)
    finished = {}

    def step():
        if beside:
            beside.step()
        finished.update(engine.step())
        return len(finished) == len(requests)

    eventually(step, "the requests to finish")
    return finished


@pytest.mark.parametrize("lengths", [[333], [20, 700, 65, 130]], ids=["one", "batch"])
def test_decoder_continues_from_the_transferred_cache(engines, counters, lengths):
    prefill, decode, counted_as = engines
    choices = random.Random(len(lengths))
    prompts = {f"prompt{size}": choices.choices(range(32000), k=size) for size in lengths}
    new_tokens = 4
    alone = generate(prefill, {name: (text, None) for name, text in prompts.items()}, new_tokens)
    computed_before = decode.tokens_computed()

    blocks = sum(math.ceil(size / BLOCK_TOKENS) for size in lengths)
    with counters.expect(prefill.pid, decode.pid, **{counted_as: blocks * BLOCK_BYTES}):
        requests = {name: (text, {"do_remote_decode": True}) for name, text in prompts.items()}
        prefilled = generate(prefill, requests, 1)
        assert prefill.cache_usage() > 0
        requests = {name: (text, prefilled[name][1]) for name, text in prompts.items()}
        decoded = generate(decode, requests, new_tokens, beside=prefill)

    for name in prompts:
        assert decoded[name][0] == alone[name][0]
    # Of each prompt, only the last token was computed again.
    assert decode.tokens_computed() - computed_before == len(prompts) * new_tokens
    eventually(lambda: not prefill.step() and prefill.cache_usage() == 0, "blocks to be freed")
