"""Puts one model, under every extension that needs no training, through four benchmarks.

python experiments/context_extension/leaderboard.py hf:EleutherAI/pythia-70m FOLDER_OF_BOOKS runs/x

After a stop, the same command goes on where it was. README.md explains the figures.
"""

import argparse
import sys
import time
from pathlib import Path

import standings

import posemb
from posemb.config.load import read_config
from posemb.data.cache import fingerprint
from posemb.errors import require
from posemb.experiment.evaluate import check_evaluation
from posemb.runs.folder import RunFolder
from posemb.runs.loading import open_model
from posemb.system import console, storage

METHOD, FACTOR = "model.position_embedding_type", "model.position_options.factor"
GROUP_SIZE = "model.position_options.group_size"
OPENINGS, OPTION = f"{Path(__file__).with_name('openings.py')}:Openings", "eval.protocol_options."


def extensions(factor):
    """Scalings and groups have fixed sizes, as they would ship. All else is the default."""
    return {
        "streaming": {METHOD: "streaming"},
        "linear": {"model.seq_len_interpolation_factor": factor},
        **{name: {METHOD: name, FACTOR: factor} for name in ("ntk", "yarn", "llama3", "mrrope")},
        **{name: {METHOD: name} for name in ("dynamic_ntk", "rerope")},
        "self_extend": {METHOD: "self_extend", GROUP_SIZE: max(8, 2 * factor)},
        "dual_chunk": {METHOD: "dual_chunk"},
    }


def parse(words):
    parser, names = argparse.ArgumentParser(description=__doc__), list(extensions(1))
    add = parser.add_argument
    add("model", help="hf:NAME or a checkpoint's folder")
    add("text", help="long documents, as in data.eval_source")
    add("workdir", type=Path)
    add("--evaluator", help="LongPPL's evaluator model; without one there is no LongPPL")
    add("--evaluator-length", type=int, help="the tokens that it may read, if past its training")
    add("--longest", type=int, default=4, choices=(2, 4, 8), help="in training lengths (4)")
    add("--documents", type=int, default=10, help="for perplexity and LongPPL (10)")
    add("--skip", type=int, default=0, help="tokens at their start, such as a book's contents (0)")
    add("--spans", type=int, default=10, help="for the forgetting curve (10), or 0 for none")
    add("--passkeys", type=int, default=10, help="for retrieval (10), or 0 for none")
    add("--extensions", nargs="*", choices=names, default=names, metavar="NAME", help="(all)")
    add("--add", nargs="+", default=[], type=Path, metavar="FILE", help="configs of further ones")
    add("--config", help="a config for all of them, as for model.dtype or eval.start_token")
    return parser.parse_args(words)


def benchmarks(asked, lengths, shared):
    """The settings of each one's evaluation, by protocol."""
    require(asked.documents >= 2, "An interval needs --documents of 2 or more.")
    require(asked.evaluator or not asked.evaluator_length, "--evaluator-length needs --evaluator.")
    for key in ("data.eval_source", "eval.lengths", "eval.protocols", "eval.examples", METHOD):
        require(key not in shared, f"The leaderboard sets {key}. Take it out of {asked.config}.")
    common = {"data.eval_source": asked.text, "eval.lengths": lengths, "wandb.mode": "disabled"}
    common |= shared
    options = {name: getattr(asked, name) for name in ("skip", "evaluator", "evaluator_length")}
    named = {f"{OPTION}Openings.{k}": v for k, v in (options | {"lengths": lengths}).items() if v}
    own = {
        "Openings": {"eval.protocols": OPENINGS, "eval.examples": asked.documents} | named,
        "forgetting_curve": {"eval.protocols": "forgetting_curve", "eval.examples": asked.spans},
        "passkey": {"eval.protocols": "passkey", "eval.examples": asked.passkeys},
    }
    return {name: common | settings for name, settings in own.items() if settings["eval.examples"]}


def scored(model, folder, settings, request):
    """An evaluation resumes by itself, but a finished one would start again."""
    record = folder / f"done-{fingerprint(request)}.json"
    if record.exists():
        return storage.read_json(record)
    began = time.process_time()
    rows = posemb.evaluate(folder, settings, model=model)
    if all(row["status"] != "out_of_memory" for row in rows):
        storage.write_json(record, rows)
    console.note(f"{folder} took {time.process_time() - began:,.0f} CPU seconds.")
    return rows


def main(words=None):
    asked = parse(words)
    trained = open_model(asked.model).experiment.objective.length
    lengths = tuple(trained << n for n in range(asked.longest.bit_length()))
    chosen = {standings.UNCHANGED: {}} | {n: extensions(asked.longest)[n] for n in asked.extensions}
    for file in asked.add:
        require(file.stem not in chosen, f"There is already a {file.stem}. Rename {file}.")
        chosen[file.stem] = read_config(str(file))

    # Every mistake shows now, and not hours in.
    shared = read_config(asked.config) if asked.config else {}
    follows_length, targets, asking = {}, {}, benchmarks(asked, lengths, shared)
    for name, changes in chosen.items():
        model = open_model(asked.model, changes).variants[0].experiment.abstract_model()
        follows_length[name] = model.stack.position.length_dependent
    for protocol, settings in asking.items():
        folder = RunFolder(asked.workdir / standings.UNCHANGED / protocol)
        plan = check_evaluation(folder, settings, asked.model)[1]
        targets[protocol] = plan.protocols[protocol].series.fingerprint

    found = {}
    for name, changes in chosen.items():
        folder, rows = asked.workdir / name, []
        for protocol, settings in asking.items():
            one_pass = protocol == "Openings" and not follows_length[name]
            own = settings | {"eval.lengths": lengths[-1:] if one_pass else lengths}
            request = [sorted((shared | changes).items()), lengths, targets[protocol]]
            rows += scored(asked.model, folder / protocol, own | changes, request)
        found[name] = standings.samples(folder, rows, lengths, bool(asked.evaluator))
        standings.write(asked.workdir, asked.model, found)
    print((asked.workdir / standings.PAGE).read_text())


if __name__ == "__main__":
    try:
        main()
    except (posemb.UsageError, posemb.RunError) as error:
        sys.exit(str(error))
