import subprocess
import sys
import textwrap
import time

PATIENCE = 60


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.005)


def allocated(client, device=0):
    return client.physical_device(device).info().allocated_bytes


def start(source, *args):
    """Starts a program that has imported what the tests' programs need."""
    source = "import os, signal, sys, time\nimport numpy as np, npud\n" + textwrap.dedent(source)
    pipe = subprocess.PIPE
    command = [sys.executable, "-u", "-c", source, *map(str, args)]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)


def run(source, *args):
    with start(source, *args) as process:
        try:
            output, _ = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 0
    return output.strip()
