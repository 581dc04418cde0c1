"""The operator's calls, compute groups and tracing."""
