"""Block and batch sizes from a model's config.json."""

import json
import math

import pytest
from installed_command import records_of, run

SHORT = (
    "bench --backend=TCP --num_iter=1 --large_blk_iter_ftr=1 --warmup_iter=0 --pool_size=1"
    " --prompt_tokens=17 --check_consistency"
)
GQA = {
    "num_hidden_layers": 3,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
MLA = {**GQA, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


def geometry(path, flags=""):
    (row,) = records_of(f"{SHORT} --model_config={path} {flags}")
    assert row["scattered"]
    return row["block_size"], row["batch_size"]


@pytest.mark.parametrize(
    ("config", "flags", "block", "batch"),
    [
        (GQA, "", 32768, 12),
        (GQA, "--tensor_parallel_size=4 --kv_cache_dtype=fp8", 4096, 12),
        (GQA, "--tensor_parallel_size=16 --tokens_per_block=32", 8192, 6),
        ({**GQA, "head_dim": 64}, "", 16384, 12),
        ({**GQA, "head_dim": None, "num_key_value_heads": None}, "", 131072, 12),
        ({**GQA, "model_type": "gemma3_text"}, "", 65536, 12),
        ({**GQA, "layer_types": ["linear_attention", "full_attention", "mamba"]}, "", 32768, 4),
        ({"text_config": without(GQA, "torch_dtype"), "dtype": "float32"}, "", 65536, 12),
        (
            {"n_layer": 1, "n_embd": 64, "n_head": 2, "multi_query": True, "dtype": "half"},
            "",
            1024,
            4,
        ),
        ({'NaN"': math.nan, "limit": [-math.inf, math.inf], **GQA}, "", 32768, 12),
        ({**GQA, "kv_lora_rank": None, "qk_rope_head_dim": 0}, "", 32768, 12),
        (MLA, "--tensor_parallel_size=8", 18432, 6),
        (MLA, "--tokens_per_block=1", 1152, 51),
    ],
)
def test_geometry(tmp_path, config, flags, block, batch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert geometry(tmp_path, flags) == (block, batch)


def test_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(GQA, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert geometry(path) == (32768, 12)


@pytest.mark.parametrize(
    ("content", "flags", "complaint"),
    [
        (None, "", "cannot read its config.json: No such file"),
        (b"", "", "line 1"),
        (b'{\n"a": }', "", "not valid JSON at line 2"),
        (json.dumps(GQA).encode("utf-16"), "", "save it as UTF-8"),
        ([], "", "no num_hidden_layers"),
        (without(GQA, "torch_dtype"), "", "give --kv_cache_dtype"),
        (without(MLA, "qk_rope_head_dim"), "", "no qk_rope_head_dim"),
        ({**GQA, "num_key_value_heads": "8"}, "", "not text in quotes"),
        ({**GQA, "num_key_value_heads": math.inf}, "", "num_key_value_heads must be a whole"),
        ({**GQA, "torch_dtype": "NaN"}, "", "'NaN' is unknown"),
        ({**MLA, "kv_lora_rank": None}, "", "no kv_lora_rank"),
        ({**GQA, "num_attention_heads": 0}, "", "num_attention_heads must be"),
        ({**GQA, "hidden_size": 1e30}, "", "hidden_size must be"),
        ({**GQA, "hidden_size": 4097}, "", "no head_dim"),
        ({**GQA, "attn_layer_period": 8}, "", "attn_layer_period is not understood"),
        ({**MLA, "linear_attn_config": {}}, "", "linear_attn_config is not understood"),
        ({**GQA, "num_kv_shared_layers": 1}, "", "num_kv_shared_layers is not understood"),
        ({**GQA, "layer_types": ["attention", "hybrid"]}, "", "'hybrid', which is not understood"),
        ({**GQA, "multi_query": "true"}, "", "multi_query must be true or false"),
        (GQA, "--tensor_parallel_size=3", "8 KV heads cannot be shared"),
        (GQA, "--kv_cache_dtype=int3", "'int3' is unknown"),
        (GQA, "--max_block_size=4096", "--max_block_size does not go with"),
        (GQA, "--prompt_tokens=16777216", "--total_buffer_size"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, content, flags, complaint):
    if content is not None:
        text = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "config.json").write_bytes(text)
    result = run(f"{SHORT} --model_config={tmp_path} {flags}")
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
