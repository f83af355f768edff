"""Does the decoder use its source? configs/encoder_decoder.py with each of NeMo's four methods.

python experiments/encoder_decoder/source_use.py FOLDER_OF_BOOKS runs/source_use
"""

import argparse
from pathlib import Path

from posemb.cli.main import main

CONFIG = Path(__file__).parents[2] / "configs" / "encoder_decoder.py"
METHODS = ("learned_absolute", "relative", "alibi", "kerple")
T5 = ["--config.model.position_options.max_distance=128", "--config.model.position_options.gain=1"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus")
parser.add_argument("workdir", type=Path)
arguments = parser.parse_args()
for method in METHODS:
    words = ["train", "--config", str(CONFIG), "--workdir", str(arguments.workdir / method)]
    words += [
        f"--config.data.source={arguments.corpus}",
        f"--config.model.position_embedding_type={method}",
    ]
    if method == "relative":
        words += T5
    if status := main(words):
        raise SystemExit(status)
raise SystemExit(main(["report", str(arguments.workdir), "--out", str(arguments.workdir)]))
