"""A device's memory when Llama 3.2 1B is fine-tuned at 131,072 tokens, by the number of shards.

    python experiments/benchmarks/long_rows.py FOLDER_OF_BOOKS [SHARDS ...]

It only compiles, for eight H100s, so it needs JAX's CUDA plugin and no GPU. A dry run reads no
weights, so an empty checkpoint of that model's shapes stands in for it.
"""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from posemb.cli.main import main

DEVICES, LENGTH = 8, 131_072
WIDTH, NARROW, WIDE, LAYERS, VOCABULARY = 2048, 512, 8192, 16, 128_256
CONFIG = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDE}
CONFIG |= {"num_hidden_layers": LAYERS, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIG |= {"vocab_size": VOCABULARY, "tie_word_embeddings": True, "rope_theta": 500_000.0}
CONFIG |= {"max_position_embeddings": LENGTH, "rms_norm_eps": 1e-5}
BLOCK = {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
BLOCK |= {"self_attn.q_proj": [WIDTH, WIDTH], "self_attn.o_proj": [WIDTH, WIDTH]}
BLOCK |= {"self_attn.k_proj": [NARROW, WIDTH], "self_attn.v_proj": [NARROW, WIDTH]}
BLOCK |= {"mlp.gate_proj": [WIDE, WIDTH], "mlp.up_proj": [WIDE, WIDTH]}
BLOCK |= {"mlp.down_proj": [WIDTH, WIDE]}


def write_stand_in(folder):
    shapes = {"embed_tokens": [VOCABULARY, WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in BLOCK.items()}
    tensors, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        tensors[f"model.{name}.weight"] = entry
    header = json.dumps(tensors).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M", name), folder)


with tempfile.TemporaryDirectory() as scratch:
    write_stand_in(Path(scratch))
    for shards in map(int, sys.argv[2:] or (8, 4, 2)):
        keys = {"train.init_from": scratch, "data.source": sys.argv[1], "train.length": LENGTH}
        keys |= {"model.sequence_shards": shards, "train.batch_size": DEVICES // shards}
        keys |= {"train.fsdp": True, "model.remat": True, "model.dtype": "bfloat16"}
        keys |= {"eval.lengths": LENGTH, "eval.position_windows": 0}
        flags = [f"--config.{key}={value}" for key, value in keys.items()]
        print(f"\n{shards} shards", flush=True)
        main(["train", "--dry-run", "--target", f"h100:{DEVICES}", *flags])
