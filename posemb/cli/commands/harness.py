"""Run tasks of lm-evaluation-harness on a run or a published model."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from posemb.cli.shared import Overrides, add_config, add_model, changes_of, keep_compiled_programs
from posemb.errors import require, require_positive

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_config(parser)
    parser.add_argument(
        "--tasks",
        required=True,
        help="the harness's task names or your YAML files, comma-separated",
    )
    parser.add_argument(
        "--limit", type=int, metavar="N", help="score only each task's first N examples"
    )
    parser.add_argument(
        "--num-fewshot",
        type=int,
        metavar="N",
        help="examples in each prompt; default: the task's own",
    )
    parser.add_argument(
        "--window",
        type=int,
        help="tokens that a perplexity task reads at a time; default: the training length",
    )
    parser.add_argument("--download", action="store_true", help="let tasks fetch their data")
    parser.add_argument("--out", metavar="FILE", help="write all results and samples as JSON")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.harness import PosembLM
    from posemb.harness.running import as_json, run_tasks
    from posemb.report.terminal import print_table
    from posemb.system import storage

    keep_compiled_programs()
    os.environ["DISABLE_MULTIPROC"] = "1"  # the bootstrap would fork, which can hang JAX
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that PyTorch is missing
    require_positive(**{"--limit": arguments.limit})
    require((arguments.num_fewshot or 0) >= 0, "--num-fewshot must be 0 or more.")
    out = None if arguments.out is None else storage.locate(arguments.out)
    require(not (out and out.is_dir()), f"--out names a file, and {out} is a folder.")
    model = PosembLM(
        arguments.model or arguments.workdir,
        changes_of(arguments, overrides),
        window=arguments.window,
        use_stored_method=arguments.use_stored_method,
    )
    options = arguments.limit, arguments.num_fewshot, arguments.download
    results = run_tasks(model, arguments.tasks.split(","), *options)
    info = model.get_model_info()
    header = ["task", "metric", "value", "standard error", "examples"]
    print_table(f"{info['label']} {info['variant']}", header, list(_rows(results)), (0, 1))
    if out:
        storage.write_bytes(out, as_json(results).encode())
        print(f"\nWrote {arguments.out}")


def _rows(results: dict[str, dict[str, Any]]) -> Iterator[list[str]]:
    def shown(value: Any) -> str:
        return f"{value:.4f}" if isinstance(value, float) else "" if value == "N/A" else str(value)

    for name, of_task in results.items():
        if of_task["status"] != "ok":
            yield [name, "", of_task["status"], "", ""]
        for task, figures in of_task.get("results", {}).items():
            for key in (key for key in figures if "," in key and "_stderr," not in key):
                error = figures.get(key.replace(",", "_stderr,", 1), "")
                cells = figures[key], error, figures.get("sample_len", "")
                yield [task, key.removesuffix(",none"), *map(shown, cells)]
