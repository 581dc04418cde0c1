import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import run

PACKAGE = Path(__file__).parent.parent
REPOSITORY = PACKAGE.parent.parent
PROTO = REPOSITORY / "proto"


def run_example(name, **env):
    command = [sys.executable, PACKAGE / "examples" / name]
    return subprocess.check_output(command, env=os.environ | env, text=True, timeout=600)


def test_restart_without_reloading(client):
    output = run_example("restart_without_reloading.py")
    assert "the same logits as from the file: The capital of France is Paris" in output
    assert client.sets() == []


def test_weight_sync(npud_daemon):
    output = run_example("weight_sync.py")
    assert "3 readers have acknowledged 5 steps" in output
    assert output.count("checked 5 steps") == 3


def test_kv_offload(npud_daemon):
    assert "200 blocks were offloaded and restored" in run_example("kv_offload.py")


@pytest.mark.parametrize("beside_the_package", [False, True])
def test_plain_grpc(npud_daemon, tmp_path, beside_the_package):
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *outputs]
    subprocess.check_call([*protoc, *PROTO.glob("npud/v1/*.proto")])
    if not beside_the_package:
        # This hides the installed one.
        (tmp_path / "npud" / "__init__.py").touch()
    assert run_example("plain_grpc.py", PYTHONPATH=str(tmp_path)) == "read back (1.0, 2.0, 3.0)\n"


@pytest.mark.parametrize("page", ["python.md", "offloading.md"])
def test_the_manuals_code_runs(npud_daemon, tmp_path, monkeypatch, page):
    manual = (REPOSITORY / "docs" / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    Path("kernels.o").write_bytes(npud_daemon.kernels())
    run("\n".join(blocks))
