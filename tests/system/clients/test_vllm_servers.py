"""A prefill server and a decode server, with a real model, beside one server that does both."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from evidence import eventually
from transformers import AutoConfig
from vllm_servers import serving

MODEL = os.environ["CLIENT_MODEL"]
BLOCK_TOKENS = 128
NEW_TOKENS = 16


def story(animal, days):
    diary = "".join(f" On day {day} it rained for {day * 7 % 11} hours." for day in range(days))
    return f"My pet is a {animal}.{diary} As I said at the start, my pet is a"


def cache_bytes(prompt):
    config = AutoConfig.from_pretrained(MODEL)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_bytes = config.hidden_size // config.num_attention_heads * 4
    tokens = math.ceil(len(prompt) / BLOCK_TOKENS) * BLOCK_TOKENS
    return tokens * config.num_hidden_layers * heads * head_bytes * 2


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    roles = [None, "kv_producer", "kv_consumer"]
    # In 16 bits, batching alone changes the rounding enough to change a greedy choice.
    logs = tmp_path_factory.mktemp("logs")
    with serving(sys.executable, MODEL, "float32", 8100, roles, logs) as started:
        yield started


def test_two_servers_give_the_text_of_one(servers, counters):
    alone, prefill, decode = servers
    prompts = [alone.tokenize(story(*facts)) for facts in [("cat", 1), ("dog", 40), ("fox", 15)]]
    expected = [alone.generate(prompt, NEW_TOKENS).text for prompt in prompts]
    size = sum(map(cache_bytes, prompts))
    counted_before = decode.metric("nixl_bytes_transferred_sum")

    def disaggregated(prompt):
        return decode.generate(prompt, NEW_TOKENS, prefill.prefill(prompt)).text

    with (
        counters.expect(prefill.worker_pid(), decode.worker_pid(), read=size),
        ThreadPoolExecutor() as pool,
    ):
        assert list(pool.map(disaggregated, prompts)) == expected

    assert len(set(expected)) == len(prompts)
    assert decode.metric("nixl_bytes_transferred_sum") - counted_before == size
    assert decode.metric("nixl_num_failed_transfers_total") == 0
    eventually(lambda: prefill.metric("kv_cache_usage_perc") == 0, "the prefiller to free blocks")


def test_decoder_believes_the_cache_over_its_own_prompt(servers):
    alone, prefill, decode = servers
    cat, dog = (alone.tokenize(story(animal, 15)) for animal in ("cat", "dog"))
    assert len(cat) == len(dog)
    about_cat, about_dog = (alone.generate(prompt, NEW_TOKENS).text for prompt in (cat, dog))
    assert about_cat != about_dog

    assert decode.generate(dog, NEW_TOKENS, prefill.prefill(cat)).text == about_cat
