import json
import subprocess
import urllib.error
import urllib.request
import uuid
from pathlib import Path
from socket import socket

import pytest

import weightsync

MAIN = Path(__file__).resolve().parents[3] / "dist/src/cli/main.js"


class Daemon:
    """A real daemon on loopback."""

    def __init__(self, folder, *flags):
        self.folder = folder
        self.flags = flags
        self.process = None

    def launch(self):
        command = ["node", MAIN, "run", "--listen", "/ip4/127.0.0.1/tcp/0", "--dir", self.folder, "--json", *self.flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        return self

    def start(self):
        weightsync.connect(self.launch().folder, timeout=60).close()
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def cli(self, *arguments):
        command = ["node", MAIN, *arguments, "--dir", self.folder, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60).stdout)

    def is_ready(self):
        url = f"http://127.0.0.1:{self.flags[self.flags.index('--http') + 1]}/readyz"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30):
                return True
        except urllib.error.HTTPError as error:
            error.close()
            return False


@pytest.fixture(scope="session")
def owner(tmp_path_factory):
    if not MAIN.exists():
        pytest.exit("Build the daemon first: npm run build", 1)
    daemon = Daemon(tmp_path_factory.mktemp("owner"))
    try:
        yield daemon.start()
    finally:
        daemon.kill()


@pytest.fixture(scope="session")
def learner(owner, tmp_path_factory):
    ticket = owner.cli("invite", "--role", "learner")["ticket"]
    daemon = Daemon(tmp_path_factory.mktemp("learner"), "--join", ticket, "--mirror", tmp_path_factory.mktemp("mirror"))
    try:
        yield daemon.start()
    finally:
        daemon.kill()


@pytest.fixture
def new_daemon(tmp_path):
    """Makes daemons that a test may kill. They are not started."""
    made = []

    def make(*flags, folder=None):
        made.append(Daemon(tmp_path / (folder or str(len(made))), *flags))
        return made[-1]

    yield make
    for daemon in made:
        daemon.kill()


@pytest.fixture
def free_port():
    with socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def mesh(owner):
    with weightsync.connect(owner.folder) as mesh:
        yield mesh


@pytest.fixture
def remote(learner):
    with weightsync.connect(learner.folder) as mesh:
        yield mesh


@pytest.fixture
def name():
    """A model of the test's own, on the shared daemons."""
    return uuid.uuid4().hex


@pytest.fixture
def mirrored(owner, learner, remote, mesh, name):
    """Publishes a path with the command line, or else an object, and returns its folder in another daemon's mirror."""

    def publish(source, *flags, **options):
        if isinstance(source, Path):
            owner.cli("publish", name, source, "--wait-for", "1", *flags)
        else:
            mesh.publish(name, source, wait_for=1, timeout=60, **options)
        return (learner.flags[-1] / name).resolve()

    return publish
