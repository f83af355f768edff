"""The search for a recipe that uses context, on validation text, and its table.

    posemb sweep --config experiments/study/search.py:code --workdir runs/search/code
    posemb sweep --config experiments/study/search.py:books --workdir runs/search/books \\
        --config.data.source=FOLDER_OF_BOOKS
    python experiments/study/search.py runs/search

Some of the models on books start from the study's `code` and `others` parts, so run those first.
"""

import sys
from pathlib import Path

from posemb.report import markup
from posemb.report.findings import findings_of
from posemb.report.tables import Number, Table, score, signed
from posemb.report.write import find_runs
from posemb.system import storage

METHOD, OPTION = "model.position_embedding_type", "model.position_options."
RATE = "train.learning_rate"
BASE = {
    "data.tokenizer": "bpe",
    "data.vocabulary_size": 1024,
    "model.qk_norm": True,
    "model.kv_shift": "keys",
    "train.optimizer": "muon",
    RATE: 6e-3,
    "train.steps": 2500,
    "train.log_every": 250,
    "train.validate_every": 2500,
    "eval.split": "validation",
    "eval.lengths": (64, 256, 1024),
    "eval.targets": 4096,
    "eval.controls": True,
    "eval.position_windows": 0,
    "wandb.mode": "disabled",
}
SLOW_GATES = {METHOD: "fox", OPTION + "initial_offset": 4, "model.tie_embeddings": True}
SHORT = {"train.length": 32, "train.batch_size": 32, "eval.lengths": (32, 128, 512)}
LONG = {"train.length": 128, "eval.lengths": (128, 512), "eval.targets": 16384}
BRIEF = {"train.steps": 1500, "eval.lengths": (64, 128, 256), "eval.targets": 8192}
TRAINED_ON_CODE = {"fox": "code/fox,learning_rate=0.012,seed=0", "dape": "others/dape,seed=0"}
AFTER_CODE = [
    {METHOD: method, "train.init_from": f"runs/study/{parent}", RATE: rate} | BRIEF
    for method, parent in TRAINED_ON_CODE.items()
    for rate in (6e-3, 1.5e-3)
]
POINTS = {
    "code": [
        {METHOD: "fox"},
        SLOW_GATES,
        {METHOD: "fox", "data.start_token": True, "eval.targets": 3072} | SHORT,
        {METHOD: "kerple"},
        {METHOD: "nape"},
        {METHOD: "scalable_softmax", OPTION + "inner": "nape"},
    ],
    "books": [SLOW_GATES, {METHOD: "kerple"} | LONG, {METHOD: "dape"} | BRIEF, *AFTER_CODE],
}
SHOWN = ("model.tie_embeddings", "data.start_token")


def get_config(corpus):
    splits = {"data.test_documents": 6, "data.validation_documents": 6} if corpus == "books" else {}
    return BASE | splits | {"sweep.points": POINTS[corpus]}


def rows_of(run):
    """One for each length past the training length."""
    config = storage.read_json(run / "config.json")
    (entry,) = findings_of([run]).comparisons[0].entries
    curve, verdict = entry.curve, entry.verdict
    corpus = "code" if config["data"]["source"] == "builtin" else "books"
    pairs = [key.split(".") for key in SHOWN]
    name = ", ".join([curve.title, *(name for section, name in pairs if config[section][name])])
    if config["train"]["init_from"]:
        name += f" from code, at a rate of {config['train']['learning_rate']}"
    for length, gains in verdict.gains.items():
        yield [
            corpus,
            name,
            Number(curve.train_length),
            Number(length),
            *(score(curve.metric, curve.points[n]) for n in (curve.train_length, length)),
            *(Number(gain, signed) for gain in (gains.gain, gains.over_window, gains.over_swapped)),
        ]


def write_table(folders):
    rows = [row for run in find_runs(folders) for row in rows_of(run)]
    header = ["corpus", "model", "trained at", "length", "perplexity as trained", "perplexity"]
    header += ["over the training length", "over a window", "over swapped text"]
    note = "One seed each, on validation text. The gains are nats per target, with 95% intervals."
    table = Table("Search", note, header, sorted(rows, key=lambda r: r[:2]), words=(0, 1))
    path = Path(__file__).with_name("results") / "search.md"
    path.write_text(markup.markdown([], [(table.title, [table])]), encoding="utf-8")


if __name__ == "__main__":
    write_table(sys.argv[1:])
