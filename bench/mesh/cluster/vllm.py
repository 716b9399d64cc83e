"""Stands in for `vllm serve`, with the routes that the daemon calls. A completion is the digest of its weights."""

import argparse
import hashlib
import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

# Longer than a waiting publisher bears with an engine that fails, as a real start is.
SECONDS_TO_START = 20

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
parser = argparse.ArgumentParser()
for argument in ("serve", "model", "--served-model-name", "--host", "--port"):
    parser.add_argument(argument)
given = parser.parse_args()
assert os.environ["VLLM_SERVER_DEV_MODE"] == "1"


def load(folder: str) -> str:
    file = Path(folder, "model.safetensors").read_bytes()
    return hashlib.sha256(file[8 + int.from_bytes(file[:8], "little") :]).hexdigest()


started = time.time()
state: dict[str, Any] = {"digest": load(given.model), "label": "default", "stall": False}


class Routes(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        reply: object = {}
        match self.path.partition("?")[0]:
            case "/v1/models":
                reply = {"data": [{"id": given.served_model_name, "root": given.model, "parent": None}]}
            case "/v1/completions":
                reply = state["digest"]
            case "/v1/stall":
                state["stall"] = True
            case "/weight_info":
                reply = {"weight_version": state["label"]}
            case "/update_weight_version":
                state["label"] = body["new_version"]
            case "/collective_rpc":
                if state["stall"]:
                    print("stalled", flush=True)
                    time.sleep(3600)
                state["digest"] = load(body["kwargs"]["weights_path"])
            case "/metrics":
                reply = f"process_start_time_seconds {started}\n"
            case "/health" | "/pause" | "/resume":
                pass
            case _:
                return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass


time.sleep(SECONDS_TO_START)
ThreadingHTTPServer((given.host, int(given.port)), Routes).serve_forever()
