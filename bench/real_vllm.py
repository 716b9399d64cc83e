"""Serves a tiny Llama in real vLLM on the CPU, and compares each update's log-probabilities with a fresh engine's.

    python bench/real_vllm.py

It needs vLLM's CPU build, peft and this project's Python client in one environment, and `npm run build`.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import weightsync

COMMAND = ["node", str(Path(__file__).resolve().parents[1] / "dist/src/cli/main.js")]
PROMPT = [1, 5, 9, 2, 7, 3, 11, 4] * 5
PATIENCE = 600
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
FLAGS = (
    "--host 127.0.0.1 --served-model-name policy --dtype bfloat16 --max-model-len 128 --enforce-eager "
    "--skip-tokenizer-init --kv-cache-memory-bytes 100000000 --gpu-memory-utilization 0.1 --enable-lora"
)
WAYS = {"vllm": [], "vllm-plugin": ["--weight-transfer-config", '{"backend": "weightsync"}']}


def llama(seed: int) -> Any:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, initializer_range=0.1, architectures=["LlamaForCausalLM"], **sizes
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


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
        self._flags, self._log = flags, log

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
        with self._log.open("a") as log:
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
            print(self._log.read_text()[-6000:], file=sys.stderr)
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def check_adapters(server: Server, trainer: weightsync.Mesh, base: Any, root: Path) -> None:
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    seen = [server.logprobs()]
    for step in (1, 2):
        for parameter in adapted.parameters():
            parameter.data *= -1 if parameter.requires_grad and parameter.shape[0] == 8 else 1
        adapted.save_pretrained(root / f"adapter-{step}")
        server.post("/v1/load_lora_adapter", {"lora_name": f"fresh-{step}", "lora_path": str(root / f"adapter-{step}")})
        trainer.publish("adapter", adapted)
        trainer.promote("adapter", "stable", wait_for="server")
        logprobs = server.logprobs("adapter")
        assert logprobs == server.logprobs(f"fresh-{step}") and logprobs not in seen
        seen.append(logprobs)
        print(f"vllm: adapter {step} equals the same adapter loaded afresh", flush=True)


def run_way(way: str, first: str, other: str, models: dict[str, Any], root: Path) -> Iterator[tuple[str, str, Any]]:
    """Yields each step, the checkpoint that is to be served after it, and the log-probabilities."""
    server = Server(WAYS[way], root / f"{way}.log")
    place = {"mirror": root / "mirror"} if way == "vllm" else {"readers": root / "readers"}
    settings = {"name": "server", "channel": "stable", "model": ["policy", "adapter"] if way == "vllm" else "policy"}
    with (
        weightsync.start(command=COMMAND) as trainer,
        weightsync.start(
            join=trainer.invite(), command=COMMAND, engine=f"{way}={server.url}", **settings, **place
        ) as node,
    ):

        def promote(at: int | None = None) -> None:
            trainer.promote("policy", "stable", at=at, wait_for="server", timeout=PATIENCE)

        def status() -> Any:
            return node.status()["models"]["policy"]

        def problem() -> str:
            return str((status()["problem"] or {}).get("message"))

        with server.running(root / first):
            yield "fresh", first, server.logprobs()
            trainer.publish("policy", models[other])
            promote()
            yield "publish and promote", other, server.logprobs()
            trainer.publish("policy", models[first], wait=True)
            yield "publish alone", other, server.logprobs()
            promote()
            yield "promote", first, server.logprobs()
            promote(at=1)
            yield "promote backwards", other, server.logprobs()
            rollback = [*COMMAND, "rollback", "policy", "2", "--dir", str(trainer.dir)]
            subprocess.run(rollback, check=True, stdout=subprocess.DEVNULL)
            promote()
            yield "rollback", first, server.logprobs()
        until("the node is not ready", lambda: not status()["ready"])
        with server.running(root / "c"):
            until("the node is ready", lambda: status()["ready"])
            yield "restart on other weights", first, server.logprobs()

            broken = models["c"].state_dict() | {"model.layers.1.self_attn.unknown.weight": torch.zeros(4)}
            order = sorted(broken, key=lambda name: name.replace("unknown", "p"))
            trainer.publish("policy", {name: broken[name] for name in order}, new_layout=True)
            trainer.promote("policy", "stable")
            until("another layout is refused", lambda: "Restart the engine" in problem())
            yield "another layout", first, server.logprobs()
            # Without its label, the engine is handed that version, and stops in the middle of a fused layer.
            server.post("/update_weight_version", {"new_version": "default"})
            until("the engine has gone back", lambda: " again." in problem())
            print(f"{way}: {problem()}", flush=True)
            promote(at=3)
            yield "a reload that fails halfway", first, server.logprobs()
            if way == "vllm":
                check_adapters(server, trainer, llama(0), root)


def main() -> None:
    models = {"a": llama(0), "b": llama(0), "c": llama(1)}
    # Only a part of each fused layer differs.
    for name, parameter in models["b"].named_parameters():
        parameter.data *= 1.5 if "q_proj" in name or "up_proj" in name else 1
    results = []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name, model in models.items():
            model.save_pretrained(root / name)

        def record(way: str, first: str, other: str) -> None:
            for step, checkpoint, logprobs in run_way(way, first, other, models, root):
                print(f"{way}: {step}: {checkpoint} {sum(logprobs):.6f}", flush=True)
                results.append((way, step, checkpoint, logprobs))

        # Each way's first engine is the fresh one for a checkpoint.
        with ThreadPoolExecutor() as pool:
            list(pool.map(record, WAYS, "ab", "ba"))
    fresh = {checkpoint: logprobs for _, step, checkpoint, logprobs in results if step == "fresh"}
    assert fresh["a"] != fresh["b"]
    wrong = [f"{way}: {step}" for way, step, checkpoint, logprobs in results if logprobs != fresh[checkpoint]]
    assert not wrong, f"These differ from a fresh engine: {wrong}"
    print(f"All {len(results) - len(fresh)} steps equal a fresh engine.")


if __name__ == "__main__":
    main()
