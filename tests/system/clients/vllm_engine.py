"""A vLLM engine on a machine without a GPU: all is vLLM's own but the model's arithmetic."""

import hashlib
import os
import random

import torch
from vllm import LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, ensure_kv_transfer_shutdown
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class HashingWorker(WorkerBase):
    """Caches noise for each token, and picks the next token by a hash of the sequence's cache.

    So, as with a model, two engines agree only if their caches do, but here to the last bit.
    """

    get_kv_connector_handshake_metadata = Worker.get_kv_connector_handshake_metadata

    def init_device(self):
        self.device = torch.device("cpu")
        self.sequences = {}
        self.tokens_computed = 0
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )

    def load_model(self):
        pass

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def get_kv_cache_layer_configs(self):
        model = self.model_config
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=model.get_total_num_kv_heads(),
            head_size=model.get_head_size(),
            dtype=model.dtype,
        )
        layers = range(model.hf_config.num_hidden_layers)
        return {f"layers.{layer}.attn": FullAttentionManager.layer_config(spec) for layer in layers}

    def initialize_from_config(self, kv_cache_config):
        ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
        layout = self.cache_config.get_resolved_kv_cache_layout()
        caches = allocate_kv_cache(kv_cache_config, self.device, layout)
        self.layers = [cache.view(torch.uint8).numpy() for cache in caches.values()]
        self.connector = ActiveKVConnector(self.vllm_config, caches)

    def execute_model(self, step):
        self._track_sequences(step)
        if not step.total_num_scheduled_tokens:
            return self.connector.no_forward(step)
        self.connector.pre_forward(step)
        counts = step.num_scheduled_tokens
        sampled = [self._forward(self.sequences[name], count) for name, count in counts.items()]
        self.connector.finish_forward()
        output = ModelRunnerOutput(req_ids=list(counts), sampled_token_ids=sampled)
        output.kv_connector_output = self.connector.post_forward(step.finished_req_ids)
        if take_results := self.connector.transfer_results_taker():
            take_results(output)
        return output

    def shutdown(self):
        ensure_kv_transfer_shutdown()

    def _track_sequences(self, step):
        for new in step.scheduled_new_reqs:
            self.sequences[new.req_id] = {
                "tokens": list(new.prompt_token_ids),
                "blocks": list(new.block_ids[0]),
                "cached": new.num_computed_tokens,
            }
        running = step.scheduled_cached_reqs
        for name, new_blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            self.sequences[name]["blocks"] += new_blocks[0] if new_blocks else []

    def _slots(self, sequence, position):
        block, offset = divmod(position, self.cache_config.block_size)
        return [layer[sequence["blocks"][block], :, offset] for layer in self.layers]

    def _forward(self, sequence, count):
        tokens = sequence["tokens"]
        for position in range(sequence["cached"], sequence["cached"] + count):
            noise = random.Random(f"{position} {tokens[position]}")
            for slot in self._slots(sequence, position):
                slot.flat = bytearray(noise.randbytes(slot.size))
        sequence["cached"] += count
        self.tokens_computed += count
        if sequence["cached"] < len(tokens):
            return []
        digest = hashlib.sha256()
        for position in range(len(tokens)):
            for slot in self._slots(sequence, position):
                digest.update(slot.tobytes())
        tokens.append(int.from_bytes(digest.digest()) % self.vocab_size)
        return tokens[-1:]


class Engine:
    def __init__(self, model, block_size, connector, role, port):
        os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(port)
        arguments = EngineArgs(
            model=model,
            skip_tokenizer_init=True,
            enforce_eager=True,
            enable_prefix_caching=False,
            block_size=block_size,
            kv_cache_memory_bytes=32 << 20,
            worker_cls=f"{__name__}.HashingWorker",
            kv_transfer_config=KVTransferConfig(
                kv_connector=connector,
                kv_role=role,
                kv_buffer_device="cpu",
                # Blocks must be freed by a notification, not by the end of their lease.
                kv_connector_extra_config={"kv_lease_duration": 3600},
            ),
        )
        self._engine = LLMEngine.from_engine_args(arguments)
        self._core = self._engine.engine_core.engine_core

    def submit(self, name, prompt, max_tokens, transfer):
        sampling = SamplingParams(
            max_tokens=max_tokens, ignore_eos=True, extra_args={"kv_transfer_params": transfer}
        )
        self._engine.add_request(name, {"prompt_token_ids": prompt}, sampling)

    def step(self):
        """The tokens and the transfer parameters of the requests that this step finished."""
        return {
            output.request_id: (list(output.outputs[0].token_ids), output.kv_transfer_params)
            for output in self._engine.step()
            if output.finished
        }

    def tokens_computed(self):
        return self._core.model_executor.driver_worker.tokens_computed

    def cache_usage(self):
        return self._core.scheduler.kv_cache_manager.usage

    def shutdown(self):
        self._core.shutdown()
