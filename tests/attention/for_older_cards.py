"""Compiles the kernel with skipping for an A100 and an L4, and prints its spills as JSON."""

import json

from posemb.benchmark.attention import Layer
from tests.attention.for_h100 import compiled

if __name__ == "__main__":
    spills = {}
    for card in ("a100", "l4"):
        for name in ("kerple", "fox"):
            programs = compiled(Layer(name, 4096), card)["programs"]
            spills |= {
                f"{card} {name} {program}": programs[program]["spilled"] for program in programs
            }
    print(json.dumps(spills))
