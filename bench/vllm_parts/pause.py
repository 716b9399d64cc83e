"""How long real training steps hold an engine's requests back, from the mirror and through the plugin."""

import shutil
import statistics
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path

from safetensors.torch import load_file

import weightsync

from .server import COMMAND, PATIENCE, PLAIN, PLUGIN, Server

STEPS, RELOADS = 50, 8


@contextmanager
def timed(url: str) -> Iterator[tuple[str, list[float]]]:
    """A proxy, and the seconds from each `/pause` that it got until it had the answer to `/resume`."""
    pauses: list[float] = []
    began: list[float] = []
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if self.path.startswith("/pause"):
                began.append(time.perf_counter())
            length = int(self.headers["Content-Length"] or 0)
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(url + self.path, self.rfile.read(length), headers, method=self.command)
            try:
                reply = opener.open(request, timeout=PATIENCE)
            except urllib.error.HTTPError as error:
                reply = error
            if self.path == "/resume" and began:
                pauses.append(time.perf_counter() - began.pop())
            with suppress(ConnectionError):
                self.send_response_only(reply.status)
                self.end_headers()
                self.wfile.write(reply.read())

        def do_GET(self) -> None:
            if self.path != "/version":
                return self.do_POST()
            # The daemon would refuse a tied model from the mirror. Those reloads are only timed.
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b'{"version": "0.35.0"}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}", pauses
        proxy.shutdown()


def measure(server: Server, kind: str, steps: list[Path], root: Path) -> float:
    """The median pause. The first version is left out, since it always comes whole."""
    settings = {"mirror": root / "mirror"} if kind == "vllm" else {}
    with (
        timed(server.url) as (url, pauses),
        weightsync.start(command=COMMAND, model="policy", engine=f"{kind}={url}", **settings) as node,
    ):
        for step in steps:
            node.publish("policy", load_file(step), wait=True, timeout=PATIENCE)
    assert len(pauses) == len(steps)
    first, *rest = (1000 * each for each in pauses)
    spread = f"{min(rest):.0f} to {max(rest):.0f} in {len(rest)} steps; the first load {first:.0f}"
    print(f"  {kind}: a pause of {statistics.median(rest):.0f} ms ({spread})", flush=True)
    return statistics.median(rest)


def compare_pauses(folder: Path, root: Path, is_plain: bool) -> None:
    """It goes forth and back over the folder's steps."""
    files = sorted(folder.glob("step-*.safetensors"))
    steps = list(islice(cycle(files + files[-2:0:-1]), STEPS + 1))
    for name, step in (("first", steps[0]), ("last", steps[-1])):
        (root / name).mkdir()
        shutil.copy(folder / "config.json", root / name)
        (root / name / "model.safetensors").symlink_to(step.resolve())
    server = Server(PLUGIN + PLAIN * is_plain, root / "vllm.log")
    with server.running(root / "first"):
        before = server.logprobs()
        print("Timing", flush=True)
        whole = measure(server, "vllm", steps[: RELOADS + 1], root)
        patched = measure(server, "vllm-plugin", steps, root)
        print(f"Through the plugin, the pause is {patched / whole:.2f} of a reload's from the mirror.", flush=True)
        after = server.logprobs()
    assert "a patch failed" not in server.log.read_text()
    with server.running(root / "last"):
        assert before != after == server.logprobs()
    print(f"After {STEPS} steps, the log-probabilities equal a fresh engine's.")
