"""Keeping an engine's model in a set, with no vLLM. `.ci/vllm` runs the real one."""

import gc
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_engine
from support import PATIENCE, allocated, eventually, run
from toy_engine import NAME, ToyEngine, check_cold_and_warm, state_of

import npud
from npud._models import Declined, _cache, _checkpoint
from npud.vllm._options import Options

GLOBALS = []


def test_a_warm_model_equals_a_cold_one_and_shares_its_weights(client):
    check_cold_and_warm(client, "cpu")


def test_a_stale_set_is_replaced_and_its_reader_keeps_it(client):
    old = ToyEngine(seed=1).start(client)
    new = ToyEngine(seed=2).start(client)
    for seed, outcome in enumerate([old, new], 1):
        assert state_of(outcome.model) == state_of(ToyEngine(seed=seed).load())
    del old, new, outcome
    gc.collect()
    eventually(lambda: client.sets()[0].importers == client.sets()[0].superseded_importers == 0)
    # With no reader, the old set goes before the new weights need its memory.
    during_load = []
    engine = ToyEngine(seed=3, also=lambda _: during_load.append(client.sets()))
    assert engine.start(client).resident and during_load == [[]]


def hide_in_a_closure(model):
    packed = model.embedding.weight.clone()
    model.embedding.kernel = lambda x: x @ packed


@pytest.mark.parametrize(
    ("also", "cause"),
    [
        (hide_in_a_closure, "embedding.kernel, a function"),
        (lambda model: setattr(model.impl, "handle", object()), "impl.handle, a object"),
        (lambda _: GLOBALS.append(torch.ones(7)), "shape (7,) outside the model"),
        (
            lambda model: GLOBALS.append(model.embedding.weight.data[1:]),
            "memory of embedding.weight",
        ),
        (lambda model: setattr(type(model.impl), "pool", 1), "impl.__class__.pool"),
        (lambda model: setattr(model, "sparse", torch.eye(2).to_sparse()), "no plain memory"),
    ],
)
def test_state_that_cannot_be_rebuilt_is_declined_by_name(client, also, cause):
    outcome = ToyEngine(also=also).start(client)
    GLOBALS.clear()
    if hasattr(toy_engine.Attention, "pool"):
        del toy_engine.Attention.pool
    assert cause in outcome.problem and outcome.resident is None
    assert state_of(outcome.model) == state_of(ToyEngine().load())
    assert (client.sets(), allocated(client)) == ([], 0)


def test_a_checkpoint_that_changes_during_the_load_is_not_kept(client):
    engine = ToyEngine(also=lambda _: setattr(engine, "seed", 5))
    assert "changed during the load" in engine.start(client).problem
    assert client.sets() == []


@pytest.mark.npud(env={"NPUD_SIM_FAULTS": "aclrtMallocAlign32:4+:fail=207001"})
def test_a_model_that_was_moved_in_part_is_dropped(client):
    outcome = ToyEngine().start(client)
    assert "could not allocate" in outcome.problem and outcome.model is None
    eventually(lambda: allocated(client) == 0)
    assert client.sets() == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda it: it.update(signature="other"),
        lambda it: it["objects"].append(["enum", ["os", "system"], "x"]),
        lambda it: it["objects"].append(["enum", ["this", "s"], "x"]),
        lambda it: it["tensors"].pop(0),
    ],
)
def test_a_set_that_does_not_fit_is_loaded_again(client, damage):
    engine = ToyEngine()
    engine.start(client)
    gc.collect()
    with client.attach_set(NAME) as attached:
        tensors = {name: np.array(it) for name, it in attached.items()}
    description = json.loads(zlib.decompress(tensors[_cache.DESCRIPTION]))
    description["tensors"].sort(key=lambda it: it.get("view") != "embedding.weight")
    damage(description)
    tensors[_cache.DESCRIPTION] = zlib.compress(json.dumps(description).encode())
    client.evict_set(NAME, timeout=PATIENCE)
    client.put_set(NAME, tensors, device=0, fingerprint=engine.fingerprint())
    outcome = engine.start(client)
    assert (engine.loads, outcome.problem) == (2, "") and "this" not in sys.modules
    assert state_of(outcome.model) == state_of(ToyEngine().load())


def test_a_parked_or_moved_set_returns_to_its_chip(client):
    ToyEngine().start(client)
    gc.collect()
    eventually(lambda: client.sets()[0].importers == 0)
    client.park_set(NAME)
    client.restore_set(NAME, 2)
    assert ToyEngine().start(client).resident.was_attached and client.sets()[0].devices == [0]


def test_an_engine_on_another_chip_copies_an_intact_set(client):
    expected, engine = state_of(ToyEngine().load()), ToyEngine()
    first = engine.start(client).model
    assert state_of(engine.start(client, chip=1).model) == expected and engine.loads == 1
    assert [info.devices for info in client.sets()] == [[0], [1]]
    first.impl.W_UV[0, 0] += 1
    assert state_of(engine.start(client, chip=2).model) == expected and engine.loads == 2


def test_loading_weights_again_is_refused(client):
    model, resident, _ = ToyEngine().start(client)
    resident.refuse(model, ["load_weights", "absent"])
    with pytest.raises(npud.FailedPreconditionError, match=r"load_weights is refused.*toy"):
        model.load_weights(1)
    assert not hasattr(model, "absent") and client.verify_set(NAME).changed_count == 0


def serve():
    source = """if True:
        import npud, sys, toy_engine
        model, resident, _ = toy_engine.ToyEngine().start(npud.connect())
        resident.watch(model)
        resident.start_verifying()
        resident.finish_verifying()
        for _ in sys.stdin:
            print(model.embedding.weight.float().sum().item(), flush=True)
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-c", source], cwd=Path(__file__).parent, text=True, **pipes
    )


def ask(engine):
    print(file=engine.stdin, flush=True)
    return float(engine.stdout.readline())


@pytest.mark.npud(keepers=True)
def test_an_engine_outlives_the_daemon_and_stops_when_its_set_is_lost(npud_daemon):
    with serve() as first, serve() as second:
        answer = ask(first)
        assert ask(second) == answer
        npud_daemon.kill()
        assert ask(first) == ask(second) == answer
        npud_daemon.restart()
        assert ask(first) == ask(second) == answer
        npud_daemon.connect().evict_set(NAME, force=True)
        for engine in [first, second]:
            assert engine.wait(PATIENCE) == 1
            assert "its weights in the set toy are lost" in engine.stderr.read()


def test_an_engine_does_not_serve_a_set_that_was_written_to(client):
    ToyEngine().start(client).model.impl.W_UV[0, 0] += 1
    with serve() as engine:
        assert engine.wait(PATIENCE) == 1 and "such as impl.W_UV" in engine.stderr.read()
    outcome = ToyEngine().start(client)
    assert not outcome.resident.was_attached
    assert state_of(outcome.model) == state_of(ToyEngine().load())


def test_a_file_with_its_old_size_and_time_is_another_checkpoint(tmp_path):
    (file := tmp_path / "model.safetensors").write_text("one")
    before, status = _checkpoint.identify(str(tmp_path)), file.stat()
    (tmp_path / "server.log").touch()
    assert _checkpoint.identify(str(tmp_path)) == before
    eventually(lambda: file.write_text("two") and file.stat().st_ctime_ns != status.st_ctime_ns)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert _checkpoint.identify(str(tmp_path)) != before
    with pytest.raises(Declined, match="not a folder"):
        _checkpoint.identify(str(tmp_path / "absent"))


def test_the_loaders_options_are_checked():
    options = Options.parse({"required": True, "wait": 5, "num_threads": 2})
    assert (options.required, options.wait, options.others) == (True, 5, {"num_threads": 2})
    assert options.set_name("Qwen/Qwen3-32B", 4) == "Qwen--Qwen3-32B.chip4"
    for bad in [{"required": "false"}, {"wait": -1}, {"wait": True}, {"name": ""}]:
        with pytest.raises(ValueError, match=next(iter(bad))):
            Options.parse(bad)


def test_the_package_and_its_plugin_import_no_engine():
    loaded = run("""
        from importlib.metadata import entry_points
        entry_points(group="vllm.general_plugins")["npud"].load()
        print({"torch", "transformers", "vllm"} & set(sys.modules))
    """)
    assert loaded == "set()"
