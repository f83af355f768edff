"""Compiles for an H100 and prints what came out, as JSON. It needs JAX's CUDA plugin."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import jax
import nvidia

from posemb.benchmark.attention import Layer
from posemb.models.parameters import parameters
from posemb.system import mesh
from posemb.training import targets

PTXAS = next(path for root in nvidia.__path__ for path in Path(root).glob("*/bin/ptxas"))
ARCHITECTURES = {"a100": "sm_80", "l4": "sm_89", "h100": "sm_90a"}


def lowered_for(target, layer):
    shape = (layer.rows, layer.length, layer.heads, layer.width)
    shapes = dict.fromkeys("qkv", shape) | {"x": (*shape[:2], layer.heads * layer.width)}
    inputs = {name: jax.ShapeDtypeStruct(size, layer.dtype) for name, size in shapes.items()}
    inputs["parameters"] = parameters(layer.method)
    with mesh.targeting(target):
        function = jax.jit(lambda inputs: layer.both_passes("pallas", inputs))
        return function.lower(mesh.like_weights(inputs, split=False))


def compiled(layer, card="h100"):
    """The scratch of both passes, and each of our programs' instructions and spills."""
    lowered, programs = lowered_for(targets.named(card), layer), {}
    with tempfile.TemporaryDirectory() as folder:
        # The pattern matches no pass, but turns on the dump of PTX.
        program = lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        for path in Path(folder).glob("*.ptx"):
            for entry in path.read_text().split(".entry ")[1:]:
                if name := re.match(r"\w*?(flash_[a-z]+)\w*", entry):
                    command = [
                        PTXAS,
                        "-v",
                        f"-arch={ARCHITECTURES[card]}",
                        f"--entry={name[0]}",
                        path,
                        "-o",
                        f"{path}.o",
                    ]
                    said = subprocess.run(
                        command, capture_output=True, text=True, check=True
                    ).stderr
                    spilled = int(re.search(r"(\d+) bytes spill stores", said)[1])
                    programs[name[1]] = {"spilled": spilled, "wgmma": "wgmma.mma_async" in entry}
    return {"scratch": program.memory_analysis().temp_size_in_bytes, "programs": programs}


if __name__ == "__main__":
    sizes = {"rows": 1, "heads": 12, "kv_heads": 12}
    layers = {
        "learned": Layer("kerple", 1 << 14, **sizes),
        "long": Layer("kerple", 1 << 20, **sizes),
        "fixed": Layer("alibi", 4000, packed=True, **sizes),
        "gated": Layer("fox", 4096, **sizes),
        "wide": Layer("kerple", 512, width=200),
        "float32": Layer("kerple", 512, dtype="float32"),
    }
    print(json.dumps({name: compiled(layer) for name, layer in layers.items()}))
