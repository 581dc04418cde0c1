"""Attaches a set once, and reads it until it is killed. It adds a byte to a file for each read.

Usage: reader.py SET FILE
"""

import sys
import time

import numpy as np

import npud

name, progress = sys.argv[1:]
client = npud.connect()
weights = np.from_dlpack(client.attach_set(name)["w"])
with open(progress, "wb", buffering=0) as reads:
    while weights.tolist() == [1.0, 2.0]:
        reads.write(b".")
        time.sleep(0.2)
sys.exit(f"the set now holds {weights}")
