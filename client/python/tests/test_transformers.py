import pytest
import torch
import transformers

import npud
from npud.transformers import attached_set, from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.tensor([[1, 5, 9, 2, 7]])
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 64}


def save(folder, kind="llama", auto=transformers.AutoModelForCausalLM, **options):
    auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **options)).save_pretrained(
        folder
    )
    return auto.from_pretrained(folder)


def test_a_hub_model_is_loaded_once_and_then_attached(client, monkeypatch):
    expected = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    cold = from_pretrained(MODEL, device=0)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", None)
    warm = from_pretrained(MODEL, device=0, dtype=torch.bfloat16)
    assert warm.lm_head.weight is warm.model.embed_tokens.weight
    for name, parameter in warm.named_parameters():
        assert parameter.data_ptr() == cold.get_parameter(name).data_ptr()
    assert torch.equal(warm(TOKENS).logits, expected(TOKENS).logits)
    assert warm.generation_config.eos_token_id == expected.generation_config.eos_token_id
    assert warm.generate(TOKENS, max_new_tokens=3).equal(
        expected.generate(TOKENS, max_new_tokens=3)
    )
    assert attached_set(warm).lost(timeout=0) is None


@pytest.mark.parametrize(
    ("kind", "auto", "options"),
    [
        ("gpt2", transformers.AutoModelForCausalLM, {}),
        ("bert", transformers.AutoModelForMaskedLM, {"intermediate_size": 8}),
        (
            "mixtral",
            transformers.AutoModelForCausalLM,
            {"intermediate_size": 8, "num_key_value_heads": 2},
        ),
    ],
)
def test_other_architectures_give_the_same_logits(client, tmp_path, kind, auto, options):
    expected = save(tmp_path, kind, auto, **options)(TOKENS).logits
    assert torch.equal(from_pretrained(tmp_path)(TOKENS).logits, expected)
    assert torch.equal(from_pretrained(tmp_path, model_class=auto)(TOKENS).logits, expected)


def test_a_changed_checkpoint_replaces_the_set(client, tmp_path):
    first = save(tmp_path, intermediate_size=8)(TOKENS).logits
    old = from_pretrained(tmp_path)
    second = save(tmp_path, intermediate_size=8)(TOKENS).logits
    assert torch.equal(from_pretrained(tmp_path)(TOKENS).logits, second)
    assert torch.equal(old(TOKENS).logits, first) and attached_set(old).superseded(60)


def test_a_dtype_that_needs_a_copy_is_refused(client, tmp_path):
    save(tmp_path, intermediate_size=8)
    assert from_pretrained(tmp_path, dtype="float16").dtype == torch.float16
    with pytest.raises(npud.FailedPreconditionError, match=r"holds torch.float16.*would copy"):
        from_pretrained(tmp_path, dtype=torch.float32)
    assert from_pretrained(tmp_path).dtype == torch.float16
    assert from_pretrained(tmp_path, dtype=torch.float32, name="wide").dtype == torch.float32
    with pytest.raises(TypeError, match="device_map"):
        from_pretrained(tmp_path, device_map="auto")
