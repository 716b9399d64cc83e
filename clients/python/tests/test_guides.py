"""Runs the four guides in docs/guides as a reader would, with real daemons.

A guide's `sh` blocks run in order, in one bash. A `python` block is saved under the name in its first line. The lines
of a `text` block must be printed, in order, though a count of bytes may differ. A block that cannot run here comes
after a comment that says what it needs.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from conftest import MAIN

GUIDES = Path(__file__).resolve().parents[3] / "docs/guides"
MARK = r"<!-- not run with the guide: (\w+) -->\n"
BLOCK = re.compile(rf"^(?:{MARK})?```(\w*)\n(.*?)^```$", re.M | re.S)
NOT_RUN = {
    "trainer.md": {"install": 1, "hosts": 10},
    "fleet.md": {"vllm": 1},
    "cluster.md": {"docker": 1, "kubernetes": 6, "slurm": 1},
    "federation.md": {},
}
# What the prose promises, beyond the output that a guide shows.
ALSO_PRINTED = {
    "trainer.md": [r"version 3 took \d{3,4} bytes\n", r"(?s)version 3 took.*step 1, sum 1000\n.*step 0, sum 500\n"],
    "fleet.md": [r"(?m)^ready$"],
    "cluster.md": [],
    "federation.md": [r"north.* 100 samples +loss", r"south.* 100 samples +loss", r"repeated 5 merges"],
}


def blocks_of(guide):
    # The one change: a loopback address of this process's own, where the guide's ports are free.
    address = ".".join(map(str, (0x7F800000 + os.getpid()).to_bytes(4, "big")))
    page = (GUIDES / guide).read_text().replace("127.0.0.1", address)
    blocks = BLOCK.findall(page)
    assert len(blocks) * 2 == page.count("```")
    assert {language for _, language, _ in blocks} <= {"sh", "python", "text"}
    return blocks


def texts_of(guide, wanted):
    return [text for needs, language, text in blocks_of(guide) if language == wanted and not needs]


@contextlib.contextmanager
def running(guide, folder):
    for program in texts_of(guide, "python"):
        (folder / re.match(r"# (\w+\.py)\n", program)[1]).write_text(program)
    (command := folder / "weightsync").write_text(f'#!/bin/sh\nexec node "{MAIN}" "$@"\n')
    command.chmod(0o755)
    paths = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {name: value for name, value in os.environ.items() if not name.startswith("WEIGHTSYNC_")}
    env |= {"PATH": paths, "no_proxy": "*"}
    bash = ["bash", "-eo", "pipefail", "-c", "".join(texts_of(guide, "sh"))]
    with (folder / "stdout").open("a") as stdout, (folder / "stderr").open("a") as stderr:
        shell = subprocess.Popen(bash, cwd=folder, env=env, stdout=stdout, stderr=stderr, start_new_session=True)
    try:
        yield shell, folder
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All four at once, since each spends much of its time waiting."""
    with contextlib.ExitStack() as stack:
        yield {guide: stack.enter_context(running(guide, tmp_path_factory.mktemp("guide"))) for guide in NOT_RUN}


def test_only_the_known_blocks_are_left_out():
    assert {page.name: Counter(re.findall(MARK, page.read_text())) for page in GUIDES.iterdir()} == NOT_RUN


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has all of 127.0.0.0/8 on loopback.")
@pytest.mark.parametrize("guide", NOT_RUN)
def test_a_guide_runs_as_written(guide, runs):
    shell, folder = runs[guide]
    with contextlib.suppress(subprocess.TimeoutExpired):
        shell.wait(110)
    printed = (folder / "stdout").read_text()
    print(printed, (folder / "stderr").read_text())
    assert shell.returncode == 0

    shown, lines = "".join(texts_of(guide, "text")).splitlines(), iter(printed.splitlines())
    assert shown
    for expected in shown:
        pattern = re.sub(r"\d+(?=\\ bytes)", r"\\d+", re.escape(expected))
        assert any(re.fullmatch(pattern, line) for line in lines), expected
    for pattern in ALSO_PRINTED[guide]:
        assert re.search(pattern, printed), pattern
