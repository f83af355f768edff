"""Continue a text with a run's model or a published one."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from posemb.cli.shared import Overrides, add_config, add_model, changes_of, keep_compiled_programs

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_config(parser)
    parser.add_argument(
        "--prompt", required=True, help="the text to continue, or an encoder-decoder's source"
    )
    parser.add_argument(
        "--special-tokens",
        action=BooleanOptionalAction,
        help="whether the prompt's </s> and the like are special tokens or plain text; default: as "
        "the model's data.special_tokens",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        default=100,
        help="the most tokens to write; default: %(default)s",
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="for sampling; default: 0, which is greedy"
    )
    parser.add_argument("--top-k", type=int, help="sample among this many likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, help="sample among the likeliest tokens that hold this probability"
    )
    parser.add_argument("--seed", type=int, help="the seed for sampling; default: 0")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.cli.writing import write
    from posemb.config.schema import LONGEST
    from posemb.errors import require, require_at_most
    from posemb.models.sampling import Sampling
    from posemb.runs.loading import open_model
    from posemb.runs.overrides import GENERATION
    from posemb.training.memory import check_cache

    keep_compiled_programs()
    require_at_most("--max-new-tokens", arguments.max_new_tokens, LONGEST)
    sampling = Sampling(arguments.temperature, arguments.top_k, arguments.top_p)
    require(arguments.seed is None or sampling.temperature, "--seed needs a --temperature above 0.")
    loaded = open_model(
        arguments.model or arguments.workdir,
        changes_of(arguments, overrides),
        arguments.use_stored_method,
        GENERATION,
    )
    check_cache(loaded.variants[0].experiment, arguments.max_new_tokens)
    count, seed = arguments.max_new_tokens, arguments.seed or 0
    for piece in write(loaded, arguments.prompt, count, sampling, seed, arguments.special_tokens):
        print(piece, end="", flush=True)
    print()
