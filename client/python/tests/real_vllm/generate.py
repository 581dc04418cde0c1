"""Runs one vLLM engine with the arguments in JSON, and prints the tokens of a greedy generation.

With a second argument, it also generates again, and waits for a line at two points on the way.
"""

import json
import sys

from vllm import LLM, SamplingParams

PROMPT, TOKENS = "The capital of France is", 24


def generate(llm, request, pauses):
    options = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    llm.llm_engine.add_request(request, PROMPT, options)
    tokens = []
    while llm.llm_engine.has_unfinished_requests():
        for output in llm.llm_engine.step():
            tokens = list(output.outputs[0].token_ids)
        if pauses and len(tokens) >= pauses[0]:
            print("PAUSED", pauses.pop(0), flush=True)
            sys.stdin.readline()
    print("TOKENS", json.dumps(tokens), flush=True)


if __name__ == "__main__":
    llm = LLM(**json.loads(sys.argv[1]))
    generate(llm, "first", [])
    if sys.argv[2:]:
        generate(llm, "second", [TOKENS // 3, 2 * TOKENS // 3])
