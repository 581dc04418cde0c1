"""`vllm serve MODEL --load-format npud`. vLLM finds this plugin through its entry point."""

import logging


def register() -> None:
    """Add the load format `npud` to vLLM. An engine with another format is not affected."""
    try:
        from ._loader import install

        install()
    except (ImportError, AttributeError) as error:
        logging.getLogger("vllm.npud").warning("npud does not support this vLLM: %r", error)
