"""A rollout worker for the CPU: follows "policy", and answers the one request that TRL makes of vLLM.

It prints the version that made each sample. Workers can share a port, and Linux then spreads the requests over them.
"""

import argparse
import json
import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import weightsync


@torch.inference_mode()
def complete(model: Any, request: dict[str, Any]) -> dict[str, Any]:
    random = torch.Generator().manual_seed(request["seed"])
    fed, cache, tokens, chosen, likeliest = request["prompt"], DynamicCache(config=model.config), [], [], []
    while len(tokens) < request["max_tokens"] and not set(tokens) & set(request["stop_token_ids"]):
        output = model(torch.tensor([fed]), cache=cache, logits_to_keep=1)
        scores = (output.logits[0, -1] / request["temperature"]).log_softmax(0)
        fed = torch.multinomial(scores.exp(), 1, generator=random).tolist()
        tokens += fed
        chosen += scores[fed].tolist()
        top = scores.topk(request["logprobs"]).indices.tolist()
        likeliest.append({f"token_id:{each}": float(scores[each]) for each in top + fed})
    return {"token_ids": tokens, "logprobs": {"token_logprobs": chosen, "top_logprobs": likeliest}}


class Server(HTTPServer):
    def server_bind(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.socket.bind(self.server_address)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    follower = weightsync.connect().follow("policy", model)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            # One sample is made by one version, which is at most one behind.
            with follower.read(max_lag=1) as version:
                choice = complete(model, request)
            print(version.seq, flush=True)
            self.answer({"choices": [choice]})

        def do_GET(self) -> None:
            """TRL asks for /health, and for /metrics and /v1/models, which it can do without."""
            self.answer({})

        def answer(self, body: object) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_request(self, *_: object) -> None:
            pass

    Server(("127.0.0.1", given.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
