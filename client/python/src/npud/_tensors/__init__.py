"""Conversions between memory and NumPy, PyTorch and DLPack."""
