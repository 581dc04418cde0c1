"""An engine restarts without reloading its weights.

One process puts a model's weights in a resident set, and is killed. A second attaches them, builds
the model on those very tensors, and must give the same logits as a model loaded from the file.
It needs PyTorch and transformers.

    npud serve --sim --socket /tmp/npud.sock &
    NPUD_SOCKET=/tmp/npud.sock python restart_without_reloading.py [MODEL_NAME_OR_FOLDER]
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

import npud

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"


def first_engine(source: str, name: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(source)
    # With its configuration in the set, the next engine needs no file at all.
    metadata = {"config": model.config.to_json_string()}
    npud.connect().put_set(name, model.state_dict(), device=0, metadata=metadata)
    print("first engine: the weights are resident, and now it is killed", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def second_engine(client: npud.Client, name: str) -> torch.nn.Module:
    started = time.perf_counter()
    attached = client.attach_set(name)
    weights = attached.torch()
    milliseconds = 1000 * (time.perf_counter() - started)
    print(f"second engine: attached {len(weights)} tensors in {milliseconds:.1f} ms")

    config = AutoConfig.for_model(**json.loads(attached.metadata["config"]))
    device = next(iter(weights.values())).device
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = model_class.from_pretrained(None, config=config, state_dict=weights).to(device)
    for key, parameter in model.named_parameters():
        if parameter.data_ptr() != weights[key].data_ptr():
            sys.exit(f"{key} was copied")
    return model


def compare_with_file(model: torch.nn.Module, source: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids.to(model.device)
    with torch.no_grad():
        logits = model(tokens).logits
        expected = AutoModelForCausalLM.from_pretrained(source).to(model.device)(tokens).logits
    if not torch.equal(logits, expected):
        sys.exit(f"the logits differ by up to {(logits - expected).abs().max()}")
    word = tokenizer.decode(logits[0, -1].argmax())
    print(f"second engine: the same logits as from the file: {PROMPT}{word}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Restart an engine without reloading.")
    parser.add_argument("model", nargs="?", default=MODEL, help="on the model hub, or a folder")
    source, name = parser.parse_args().model, f"restart-{os.getpid()}"

    with npud.connect() as client:
        first = multiprocessing.get_context("spawn").Process(
            target=first_engine, args=(source, name)
        )
        first.start()
        first.join()
        if first.exitcode != -signal.SIGKILL:
            sys.exit("the first engine failed")
        try:
            compare_with_file(second_engine(client, name), source)
        finally:
            client.evict_set(name, force=True)


if __name__ == "__main__":
    main()
