"""Runs on both hosts of the first-token benchmark: a real model, and its cache in a pool."""

import math
import sys
import time
import zlib
from typing import Any

import numpy as np
import prefill_decode
import torch

from benchmarks.fabric.endpoints import BLOCK_BYTES, Move, PoolInfo, open_endpoint
from benchmarks.runner.suite import Engine

TIMEOUT_S = 60


class ModelHost:
    def __init__(
        self,
        name: str,
        engine: Engine,
        model: str,
        shapes: list[tuple[int, ...]],
        extra_packages: list[str],
    ) -> None:
        sys.path.extend(extra_packages)
        self._model = prefill_decode.load_model(model)
        sizes = [math.prod(shape) for shape in shapes]
        block_floats = BLOCK_BYTES // 4
        self._pool = np.zeros((math.ceil(sum(sizes) / block_floats), block_floats), np.float32)
        parts = torch.from_numpy(self._pool).flatten()[: sum(sizes)].split(sizes)
        self._cache: list[Any] = [
            part.view(shape) for part, shape in zip(parts, shapes, strict=True)
        ]
        self._endpoint = open_endpoint(name, engine, self._pool)

    def info(self) -> PoolInfo:
        return self._endpoint.info

    def add_peer(self, peer: PoolInfo) -> None:
        self._endpoint.add_peer(peer)

    def clear(self) -> None:
        self._pool.fill(0)

    def prefill(self, prompt: list[int]) -> int:
        tensors, token = prefill_decode.run_prompt(self._model, prompt)
        for kept, computed in zip(self._cache, tensors, strict=True):
            kept.copy_(computed)
        return token

    def pull(self, peer: str) -> float:
        blocks = list(range(len(self._pool)))
        start = time.monotonic()
        request = self._endpoint.post(Move("READ", peer, blocks, blocks))
        end = self._endpoint.finish(request, start + TIMEOUT_S)
        if end is None:
            raise TimeoutError(f"the cache did not arrive in {TIMEOUT_S} s")
        return end - start

    def decode(self, token: int, count: int) -> list[int]:
        return prefill_decode.decode(self._model, self._cache, token, count)

    def checksum(self) -> int:
        return zlib.crc32(self._pool.data)
