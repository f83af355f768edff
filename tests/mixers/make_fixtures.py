"""Writes random weights, an input and the float32 output of transformers' own recurrent layers.

    pip install -r tests/fixtures/oracle-requirements.txt
    python tests/mixers/make_fixtures.py

The layers of Qwen3.5 and Granite 4 are checked within whole models, in tests/pretrained.
"""

from pathlib import Path

import numpy as np
import torch
import transformers as hf
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridGatedDeltaNet

FOLDER = Path(__file__).parent / "fixtures"
WIDTH, LENGTH = 16, 70  # more than two chunks of the recurrence
KIMI = hf.KimiLinearConfig(
    hidden_size=WIDTH, linear_num_heads=3, linear_head_dim=6, rms_norm_eps=0.02
)
OLMO = hf.OlmoHybridConfig(
    hidden_size=WIDTH,
    num_attention_heads=2,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=6,
    linear_value_head_dim=5,
    linear_allow_neg_eigval=True,
)


def write(name, layer):
    torch.manual_seed(0)
    for key, value in layer.named_parameters():
        noise = torch.randn_like(value)
        if key.endswith("A_log"):  # slow enough for a state to outlast a chunk
            value.copy_(noise - 3)
        else:
            value.copy_(0.3 * noise + ("norm" in key))
    x = torch.randn(1, LENGTH, WIDTH)
    arrays = layer.state_dict() | {"input": x, "output": layer.eval()(x)}
    np.savez(FOLDER / f"{name}.npz", **{key: value.numpy() for key, value in arrays.items()})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    FOLDER.mkdir(exist_ok=True)
    write("kimi_linear", KimiLinearDeltaAttention(KIMI, 0))
    write("olmo_hybrid", OlmoHybridGatedDeltaNet(OLMO, 0))
