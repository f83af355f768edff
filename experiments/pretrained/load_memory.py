"""The host memory that loading a published model takes, beyond what its devices hold.

    python experiments/pretrained/load_memory.py hf:HuggingFaceTB/SmolLM3-3B --dtype bfloat16
    python experiments/pretrained/load_memory.py hf:HuggingFaceTB/SmolLM2-135M --training

It needs Linux. The devices are virtual, so their memory is this process's too. After each transfer
the script therefore reads the peak resident size since the last one, and subtracts the weights that
were on the devices before it. The largest remainder is an upper bound for a host with accelerators:
it still counts the part in transfer, and the pages of the file that were mapped to read it.
"""

import argparse
import re
from pathlib import Path
from unittest import mock

import jax

from posemb.experiment.request import Request
from posemb.runs.loading import open_model

MIB = 2**20


def peak_since_last() -> int:
    peak = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    return int(peak) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--training", action="store_true", help="load as train.init_from does")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    dtype = {"model.dtype": arguments.dtype}
    if arguments.training:
        config = {"train.init_from": arguments.model, "train.fsdp": True, "data.source": "builtin"}
        request = Request.of(config, dtype, None)
        experiment = request.experiment.with_tokenizer(request.parent.tokenizer)
    else:
        opened = open_model(arguments.model, dtype)

    device_put, held, extra = jax.device_put, dict.fromkeys(jax.devices(), 0), []

    def measured(array, device):
        placed = jax.block_until_ready(device_put(array, device))
        extra.append(peak_since_last() - idle - sum(held.values()))
        held[device] += placed.nbytes
        return placed

    peak_since_last()
    idle = peak_since_last()
    with mock.patch("jax.device_put", measured):
        weights = request.parent.weights_for(experiment)[0] if arguments.training else opened.values
    extra.append(peak_since_last() - idle - sum(held.values()))
    sizes = {
        "weights": sum(x.nbytes for x in jax.tree.leaves(weights)),
        "largest_tensor": max(x.nbytes for x in jax.tree.leaves(weights)),
        "on_each_device": max(held.values()),
        "host_before": idle,
        "host_peak_above_that": max(extra),
    }
    print(" ".join(f"{name}_mib={size / MIB:.0f}" for name, size in sizes.items()))


if __name__ == "__main__":
    main()
