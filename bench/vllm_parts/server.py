"""A real vLLM on the CPU and on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

COMMAND = ["node", str(Path(__file__).resolve().parents[2] / "dist/src/cli/main.js")]
PROMPT = [1, 5, 9, 2, 7, 3, 11, 4] * 5
PATIENCE = 600
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]),
}
FLAGS = (
    "--host 127.0.0.1 --served-model-name policy --dtype bfloat16 --max-model-len 128 --enforce-eager "
    "--skip-tokenizer-init --kv-cache-memory-bytes 100000000 --gpu-memory-utilization 0.1"
)
PLUGIN = ["--weight-transfer-config", '{"backend": "weightsync"}']
PLAIN = ["--worker-extension-cls", "plain_weights.Extension"]


def until(what: str, is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        assert time.monotonic() < deadline, f"Gave up waiting until {what}."
        time.sleep(0.2)


class Server:
    def __init__(self, flags: list[str], log: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._flags, self.log = flags, log

    def post(self, path: str, body: object) -> bytes:
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as reply:
            return bytes(reply.read())

    def logprobs(self, model: str = "policy") -> list[float]:
        body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        reply = json.loads(self.post("/v1/completions", body | {"return_tokens_as_token_ids": True}))
        return list(reply["choices"][0]["logprobs"]["token_logprobs"])

    @contextmanager
    def busy(self, model: str = "policy") -> Iterator[list[object]]:
        """Two clients send one request after another. The list gets each answer, or the error in its place."""
        answers: list[object] = []
        is_over = Event()

        def ask() -> None:
            while not is_over.is_set():
                try:
                    answers.append(self.logprobs(model))
                except OSError as error:
                    answers.append(error)

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(ask) for _ in range(2)]
            try:
                yield answers
            finally:
                is_over.set()
            for client in clients:
                client.result()

    @contextmanager
    def running(self, checkpoint: Path) -> Iterator[None]:
        command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            str(checkpoint),
            "--port",
            str(self.port),
        ]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [*command, *FLAGS.split(), *self._flags],
                env=os.environ | ENVIRONMENT,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

        def is_up() -> bool:
            assert process.poll() is None, "vLLM did not start."
            with suppress(OSError):
                self.post("/reset_prefix_cache", {})
                return True
            return False

        try:
            until("vLLM answers", is_up)
            yield
        except Exception:
            print(self.log.read_text()[-6000:], file=sys.stderr)
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
