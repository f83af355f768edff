"""Save a decoder, with its RoPE scaling, as a checkpoint that transformers can load."""

from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, add_config, add_model, changes_of

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_config(parser)
    parser.add_argument(
        "--out", required=True, help="a new or empty local folder for the checkpoint"
    )


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.errors import require
    from posemb.pretrained import check_export, export
    from posemb.pretrained.export_config import loaded_by
    from posemb.runs.loading import open_model
    from posemb.system import console, hosts, storage

    require("://" not in arguments.out, "--out must be a local folder. Copy it from there.")
    hosts.check()
    loaded = open_model(
        arguments.model or arguments.workdir,
        changes_of(arguments, overrides),
        arguments.use_stored_method,
    )
    experiment = loaded.variants[0].experiment
    check_export(experiment.model_config, experiment.settings.flat, arguments.out)
    folder = export(
        loaded.model,
        experiment.settings.flat,
        loaded.origin.tokenizer,
        arguments.out,
        loaded.start_token,
        loaded.end_tokens,
    )
    config = storage.read_json(storage.locate(folder) / "config.json")
    console.note(
        f"{loaded_by(config)} will load it as a model of the {config['model_type']} family."
    )
    print(f"Wrote {folder}")
