"""Compiles the kernel for an L4. XLA raises if a program needs more than its shared memory."""

from posemb.benchmark.attention import Layer
from posemb.training import targets
from tests.attention.for_h100 import lowered_for

if __name__ == "__main__":
    l4 = targets.named("l4")
    for width, dtype in ((64, "bfloat16"), (128, "bfloat16"), (256, "bfloat16"), (16, "float32")):
        lowered_for(l4, Layer("kerple", 512, width=width, dtype=dtype)).compile()
