"""vLLM's HTTP servers on the CPU, and the two requests that its prefill/decode proxy makes."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from evidence import eventually, libraries_in

START_TIMEOUT_S = 1000
REQUEST_TIMEOUT_S = 600
MAX_TOKENS = 2048

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """One server. With a role, it has the NIXL connector; without, it works alone."""

    def __init__(self, python, model, dtype, port, role, log_directory):
        self._url = f"http://127.0.0.1:{port}"
        self._log = Path(log_directory) / f"vllm-{port}.log"
        command = [python, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}"]
        command += ["--served-model-name=model", "--host=127.0.0.1", f"--port={port}"]
        command += [f"--dtype={dtype}", f"--max-model-len={MAX_TOKENS}", "--enforce-eager"]
        command += ["--kv-cache-memory-bytes=512M", "--gpu-memory-utilization=0.05"]
        # A prompt that is sent twice must be computed, and moved, twice.
        command += ["--no-enable-prefix-caching"]
        if role:
            transfer = {
                "kv_connector": "NixlConnector",
                "kv_role": role,
                "kv_buffer_device": "cpu",
                "kv_load_failure_policy": "fail",
                "kv_connector_extra_config": {"kv_lease_duration": 3600},
            }
            command += [f"--kv-transfer-config={json.dumps(transfer)}"]
        environment = os.environ | {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1000),
            # The connector pins its worker to one core, where more threads would only queue.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": "1",
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"vLLM exited; {self._log} ends:\n{self._log.read_text()[-4000:]}")
        with suppress(urllib.error.URLError), self._open("/health"):
            return True
        return False

    def worker_pid(self):
        """The process that holds the cache, and so the transfer library."""
        children = psutil.Process(self._process.pid).children(recursive=True)
        (worker,) = (child for child in children if "Worker" in child.name())
        return worker.pid

    def library(self):
        (library,) = libraries_in(self.worker_pid())
        return library

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def stop(self):
        self.signal(signal.SIGKILL)
        self._process.wait()

    def tokenize(self, text):
        with self._open("/tokenize", prompt=text) as response:
            return json.load(response)["tokens"]

    def metric(self, name):
        with self._open("/metrics") as response:
            values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", response.read().decode(), re.M)
        if not values:
            raise LookupError(f"the server has no metric {name}")
        return sum(map(float, values))

    def prefill(self, prompt):
        """Computes the prompt's cache, and returns what a decoder needs to fetch it."""
        with self._complete(prompt, 1, {"do_remote_decode": True}, stream=False) as response:
            return json.load(response)["kv_transfer_params"]

    def generate(self, prompt, max_tokens, transfer=None):
        pieces, first_token_at = [], None
        with self._complete(prompt, max_tokens, transfer, stream=True) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    first_token_at = first_token_at or time.perf_counter()
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RuntimeError(f"vLLM failed: {event['error']}; see {self._log}")
                    pieces.append(event["choices"][0]["text"])
        return Completion("".join(pieces), first_token_at)

    def _complete(self, prompt, max_tokens, transfer, stream):
        return self._open(
            "/v1/completions",
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            stream=stream,
            kv_transfer_params=transfer,
        )

    def _open(self, path, **fields):
        body = json.dumps({"model": "model", **fields}).encode() if fields else None
        request = urllib.request.Request(
            self._url + path, body, {"Content-Type": "application/json"}
        )
        return _opener.open(request, timeout=REQUEST_TIMEOUT_S)


@dataclass
class Completion:
    text: str
    first_token_at: float


@contextmanager
def serving(python, model, dtype, first_port, roles, log_directory):
    with ExitStack() as stack:
        servers = []
        for port, role in enumerate(roles, first_port):
            servers.append(Server(python, model, dtype, port, role, log_directory))
            stack.callback(servers[-1].stop)
        for server in servers:
            eventually(server.is_ready, "vLLM to start", START_TIMEOUT_S)
        yield servers
