import json
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import weightsync

COMMAND = [sys.executable, "-m", "weightsync"]


def test_the_command_is_of_this_release_and_exits_with_the_daemons_codes(tmp_path):
    def run(*arguments):
        return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=60)

    assert run("--version").stdout.strip() == metadata.version("weightsync")
    assert run("status", "--dir", tmp_path).returncode == 1
    assert run("status", "--no-such-flag").returncode == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_is_the_daemons_own_process(tmp_path, number):
    with subprocess.Popen([*COMMAND, "run", "--dir", tmp_path, "--no-listen"], stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["pid"] == process.pid
        finally:
            process.send_signal(number)
    assert process.returncode == 0


def test_another_weightsync_on_the_path_is_not_run(tmp_path, monkeypatch):
    (tmp_path / "weightsync").write_text("#!/bin/sh\nexit 99\n")
    (tmp_path / "weightsync").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with weightsync.start() as mesh:
        version = mesh.publish("policy", {"weight": np.ones(3, np.float32)})
        assert mesh.export("policy", tmp_path / "policy.safetensors") == version


def test_the_package_has_the_licence_of_all_that_it_bundles_and_no_native_code():
    if not (notices := [each for each in metadata.files("weightsync") if each.name == "THIRD-PARTY.txt"]):
        pytest.skip("It was not installed from a wheel.")
    top, notice = Path(notices[0].locate()).parent, notices[0].read_text()
    listed = {line.split()[0]: line.endswith("*") for line in notice.splitlines() if line.startswith("node_modules/")}
    packages = [*top.glob("**/node_modules/[!@]*"), *top.glob("**/node_modules/@*/*")]
    assert {str(each.relative_to(top)) for each in packages} == set(listed)
    assert all(bare or list((top / place).glob("[Ll][Ii][Cc]*")) for place, bare in listed.items())
    assert "Apache License" in (top / notice.split("whose text is in ")[1].split(".\n")[0]).read_text()
    assert not list(top.rglob("*.node"))
