"""torch_npu works whichever of it and npud is imported, or starts CANN, first."""

import numpy as np
import pytest
from support import run

STEPS = {
    "import": "import torch",
    "init": "torch.npu.init()",
    "allocate": "early = torch.ones(2).npu()",
    "attach": "attached = npud.connect().attach_set('set')",
    "attach and close": "(client := npud.connect()).attach_set('set').close(); client.devices()",
}


@pytest.mark.parametrize(
    "order",
    [
        ["attach", "import"],
        ["attach and close", "import"],
        ["import", "attach"],
        ["import", "init", "attach", "allocate"],
        ["import", "allocate", "attach and close"],
    ],
    ids=", ".join,
)
def test_npud_never_spoils_the_start_of_torch_npu(client, order):
    client.put_set("set", {"x": np.arange(3)}, device=0)
    checks = [
        "from concurrent.futures import ThreadPoolExecutor",
        "assert torch.npu.mem_get_info()[1] == 64 << 30",
        "assert ThreadPoolExecutor().submit(torch.npu.mem_get_info).result()[1] == 64 << 30",
        "assert 'early' not in globals() or early.cpu().tolist() == [1, 1]",
        "view = npud.connect().attach_set('set')['x'].torch()",
        "print(torch.npu.get_device_properties(0).name[:10], view.device, view.cpu().tolist())",
    ]
    program = "\n".join([*map(STEPS.get, order), *checks])
    assert run(program) == "Ascend910B npu:0 [0, 1, 2]"


def test_npud_passes_the_configuration_that_the_user_chose_for_torch_npu(client, monkeypatch):
    monkeypatch.setenv("TORCH_ACL_INIT_CONFIG_PATH", "/no/such/acl.json")
    program = """
        try:
            npud.connect().device(0).allocate_local(4)
        except npud.LocalRuntimeError as error:
            print(error, "torch" in sys.modules)
    """
    output = run(program)
    assert "/no/such/acl.json" in output and output.endswith("False")


@pytest.mark.parametrize(("host", "advice"), [("", "NPUD_SIM_DIR must name"), ("other", "joined")])
def test_a_simulator_on_another_host_is_explained(client, monkeypatch, tmp_path, host, advice):
    monkeypatch.setenv("NPUD_SIM_DIR", host and str(tmp_path / host))
    program = """
        try:
            npud.connect().device(0).allocate(4, shareable=True).attach()
        except npud.LocalRuntimeError as error:
            print(error)
    """
    assert advice in run(program)
