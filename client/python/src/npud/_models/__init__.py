"""Keeps a loaded PyTorch model in a resident set, and builds the model again on that set.

Nothing here imports an engine. `_graph` notes a model's objects before its weights are loaded.
`_record` describes what loading has changed, as JSON and a list of storages, and `_replay` makes
the same changes to a new model. `_cache` decides which of them to run.
"""


class Declined(Exception):
    """npud cannot keep this model, or cannot use the set that it has. The message says why."""
