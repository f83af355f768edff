"""posemb in processes of its own: with virtual devices, in pairs, or to be killed."""

import os
import socket
import subprocess
import sys
import time

from tests.helpers import ROOT

TIMEOUT = 600


def launch(*words, devices=1, module="posemb", **options):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    if devices is None:  # the command chooses
        del env["JAX_NUM_CPU_DEVICES"]
    env |= {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, words)], env=env, **pipes, **options
    )


def finish(process, code=0):
    try:
        said = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.kill()
    assert process.returncode == code, said
    return said


def launch_pair(*words, folders=(None, None), **options):
    """Two hosts, which meet on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = ("--coordinator", address, "--num-processes", 2, "--process-id")
    return [launch(*words, *hosts, index, cwd=folders[index], **options) for index in (0, 1)]


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)
