"""An engine with no vLLM, whose loading does to a model what vllm-ascend's does."""

import enum
import logging

import torch

import npud
from npud._models import _cache
from npud._models._claim import Slot
from npud._models._graph import Rules
from npud._tensors import _storages

NZ = 29
NAME = npud.Name("toy")
ROWS = 256


class Kernel(enum.Enum):
    NATIVE = 1
    FUSED = 2


class EngineParameter(torch.nn.Parameter):
    pass


class Attention:
    """This is not a module, like the `impl` of vLLM's attention."""

    def __init__(self):
        self.kernel, self.is_fused = Kernel.NATIVE, False


class Linear(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = EngineParameter(
            torch.empty(ROWS, 136, dtype=torch.half, device=device), False
        )
        self.weight.weight_loader = self.weight_loader

    def weight_loader(self, parameter, values):
        parameter.data.copy_(values)


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.embedding, self.head = Linear(device), Linear(device)
        self.head.weight = self.embedding.weight
        self.layers = torch.nn.ModuleList(Linear(device) for _ in range(5))
        self.impl = Attention()
        self.register_buffer("rotary", torch.arange(8.0).to(device), persistent=False)
        self.register_buffer("scale", torch.ones(1).to(device))
        self.scratch = torch.zeros(4).to(device)

    def load_weights(self, seed):
        random = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            parameter.weight_loader(parameter, torch.rand(parameter.shape, generator=random).half())
        self.scale.data.copy_(torch.tensor([seed + 2.0]))


def to_fractal_nz(weight):
    """The simulator has no operator for the real conversion, so this only keeps the bytes."""
    if weight.device.type != "npu":
        return weight.clone()
    import torch_npu

    torch.npu.config.allow_internal_format = True
    options = {"dtype": weight.dtype, "device": weight.device, "acl_format": NZ}
    packed = torch_npu.empty_with_format(weight.shape, **options)
    _storages.raw(packed).copy_(
        _storages.raw(weight).cpu().repeat(2)[: _storages.raw(packed).nbytes]
    )
    return packed


def process(model):
    transposed, packed, replaced, split, absorbed = model.layers
    transposed.weight.data = transposed.weight.data.T
    packed.weight.data = to_fractal_nz(packed.weight.data)
    packed.as_words = packed.weight.data.view(torch.int32)
    old = replaced.weight
    replaced.weight = torch.nn.Parameter(to_fractal_nz(old.data).T, False)
    replaced.weight.weight_loader, replaced.weight.output_dim = replaced.weight_loader, 1
    split.parts = list(split.weight.data.split(100))
    split.on_host = torch.tensor([0.5, float(split.weight.data[0].cpu()[0])])
    del split.weight
    model.impl.W_UV = absorbed.weight.data.cpu()[:8].clone().to(old.device)
    model.impl.kernel, model.impl.is_fused = Kernel.FUSED, True
    model.impl.settings = {"dtype": torch.int8, "shape": old.shape, 3: (None, float("inf"))}
    absorbed.weight = torch.nn.Parameter(torch.empty(0, device=old.device), False)
    model.scale_float = float(model.scale.cpu())


class ToyEngine:
    rules = Rules()

    def __init__(self, device="cpu", seed=0, also=lambda model: None):
        self.device, self.seed, self.also, self.loads = torch.device(device), seed, also, 0

    def build(self):
        return Model(self.device)

    def load(self, on_built=lambda model: None):
        self.loads += 1
        on_built(model := self.build())
        model.load_weights(self.seed)
        process(model)
        self.also(model)
        return model.eval()

    def forget(self):
        pass

    def fingerprint(self):
        return f'{{"checkpoint": {self.seed}}}'

    def start(self, client, chip=0):
        name = npud.Name(f"toy{chip or ''}")
        slot = Slot(client, name, chip, self.fingerprint(), 60, logging.getLogger("toy"))
        return _cache.load(slot, slot.claim(), self)


def tensors_of(model):
    split, impl = model.layers[3], model.impl
    hidden = [model.layers[1].as_words, *split.parts, split.on_host, impl.W_UV, model.scratch]
    return [*model.parameters(), *model.buffers(), *hidden]


def state_of(model):
    """All that must be the same however the model was loaded."""
    tensors = [
        (
            (type(it), it.device, it.dtype, it.shape, it.stride(), it.storage_offset()),
            _storages.format_of(it),
            _storages.raw(it).cpu().numpy().tobytes() if it.numel() else b"",
        )
        for it in tensors_of(model)
    ]
    replaced, parts = model.layers[2], model.layers[3].parts
    assert model.head.weight is model.embedding.weight
    assert parts[1].data_ptr() == parts[0].data_ptr() + parts[0].nbytes
    assert model.layers[1].as_words.data_ptr() == model.layers[1].weight.data_ptr()
    assert replaced.weight.weight_loader == replaced.weight_loader
    assert model.layers[0].weight.weight_loader == model.layers[0].weight_loader
    values = model.impl.kernel, model.impl.is_fused, model.impl.settings, model.scale_float
    return tensors, list(model.state_dict()), values, replaced.weight.output_dim, model.training


def check_cold_and_warm(client, device):
    """Return the cold and the warm model."""
    expected = state_of(ToyEngine(device).load())
    engines = ToyEngine(device), ToyEngine(device)
    outcomes = [engine.start(client) for engine in engines]
    assert [it.problem for it in outcomes] == ["", ""]
    assert [engine.loads for engine in engines] == [1, 0]
    cold, warm = (it.model for it in outcomes)
    assert state_of(cold) == expected and state_of(warm) == expected
    for one, other in zip(cold.parameters(), warm.parameters(), strict=True):
        assert one.data_ptr() == other.data_ptr()
    assert cold.impl.W_UV.data_ptr() == warm.impl.W_UV.data_ptr()
    for name in ["rotary", "scale", "scratch"]:
        assert getattr(cold, name).data_ptr() != getattr(warm, name).data_ptr()
    assert client.verify_set(NAME).changed_count == 0
    return cold, warm
