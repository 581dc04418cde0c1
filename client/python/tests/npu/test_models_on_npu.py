"""Keeping a model of torch_npu's tensors in a set."""

import gc
import logging

import pytest
import torch
import torch_npu
import transformers
from toy_engine import NZ, ToyEngine, check_cold_and_warm

import npud
import npud.transformers
from npud._models import _cache
from npud._models._claim import Slot
from npud.vllm import _budget
from npud.vllm._options import NAMESPACE, Options

MIB = 1 << 20


def test_formats_strides_and_ties_survive(client):
    for model in check_cold_and_warm(client, "npu:0"):
        transposed, packed, replaced = (layer.weight for layer in model.layers[:3])
        assert [torch_npu.get_npu_format(it) for it in (packed, replaced)] == [NZ, NZ]
        assert transposed.stride() == replaced.stride() == (1, 136)
        assert model.layers[3].on_host.device.type == "cpu"


def test_a_model_on_the_host_is_declined(client):
    assert "the model is on cpu" in ToyEngine("cpu").start(client).problem


class LargeEngine(ToyEngine):
    """Its model has eight weights of 24 MiB."""

    def build(self):
        weights = (torch.empty(24 * MIB, dtype=torch.uint8, device="npu") for _ in range(8))
        model = torch.nn.Module()
        for n, weight in enumerate(weights):
            model.register_parameter(str(n), torch.nn.Parameter(weight, False))
        return model

    def load(self, on_built):
        on_built(model := self.build())
        return model


class MemorySnapshot:
    """The fields of vLLM's class that vllm-ascend's worker reads."""

    device_ = torch.device("npu:0")

    def __init__(self):
        self.measure()

    def measure(self):
        self.free_memory, total = torch.npu.mem_get_info(0)
        self.cuda_memory = total - self.free_memory
        self.non_torch_memory = self.cuda_memory - torch.npu.memory_reserved(0)


def test_the_chip_holds_the_weights_once_and_the_budget_counts_them_once(client, monkeypatch):
    gc.collect()
    torch.npu.empty_cache()
    empty, used, copy_bytes = MemorySnapshot(), [], _cache._weights.copy_bytes

    def measuring_copy(*tensors):
        used.append(empty.free_memory - MemorySnapshot().free_memory)
        copy_bytes(*tensors)

    monkeypatch.setattr(_cache._weights, "copy_bytes", measuring_copy)
    name = npud.Name(Options().set_name("model", 0), NAMESPACE)
    for is_warm in [False, True]:
        with _budget.counting_sets_as_free(MemorySnapshot, Options(), "model"):
            first = MemorySnapshot()
        engine, allocated = LargeEngine("npu:0"), torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        slot = Slot(client, name, 0, engine.fingerprint(), 0, logging.getLogger())
        outcome = _cache.load(slot, slot.claim(), engine)
        assert outcome.resident.was_attached == is_warm
        # Each weight takes one page more than its size.
        assert first.free_memory == pytest.approx(empty.free_memory, abs=32 * MIB)
        charged = MemorySnapshot().non_torch_memory - first.non_torch_memory
        charged += torch.npu.memory_allocated() - allocated
        assert 8 * 24 * MIB <= charged <= 9 * 26 * MIB
        del outcome
    assert max(used) <= 10 * 26 * MIB
    assert torch.npu.max_memory_allocated() - allocated <= 3 * 26 * MIB


def test_a_transformers_model_is_on_the_npu(client, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    (source := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    cold, warm = (npud.transformers.from_pretrained(tmp_path, device=1) for _ in range(2))
    assert warm.lm_head.weight is warm.model.embed_tokens.weight
    assert warm.lm_head.weight.data_ptr() == cold.lm_head.weight.data_ptr()
    expected = {**dict(source.named_parameters()), **dict(source.named_buffers())}
    for name, tensor in [*warm.named_parameters(), *warm.named_buffers()]:
        assert tensor.device == torch.device("npu:1") and tensor.cpu().equal(expected.pop(name))
    assert expected == {}
