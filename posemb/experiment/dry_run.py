"""`--dry-run`: compiles a launch's programs to report their cost, and writes nothing."""

from collections.abc import Generator, Iterator, Sequence

import jax

from posemb.attention import backends, device
from posemb.config.resolve import Experiment
from posemb.evaluation.plan import Plan
from posemb.evaluation.scoring import Scorer
from posemb.experiment import duration
from posemb.experiment.backend_checks import backends_by_length, scorable
from posemb.experiment.job import Job
from posemb.models.parameters import count, parameters
from posemb.runs.loading import LoadedModel
from posemb.runs.published import Published
from posemb.runs.variants import Variant
from posemb.system import mesh
from posemb.training import targets
from posemb.training.memory import check_sizes, planned_bytes

Line = tuple[str, str]


def training_flops(job: Job) -> float:
    return job.flops_per_step * job.experiment.settings.train.steps


def dry_run_of_stages(jobs: Sequence[Job]) -> Generator[Line, None, list[float | None]]:
    """Returns each stage's seconds."""
    seconds = []
    for number, job in enumerate(jobs, 1):
        if jobs[1:]:
            yield "stage", f"{number} of {len(jobs)}"
        seconds.append((yield from dry_run(job)))
    return seconds


def dry_run(job: Job) -> Generator[Line, None, float | None]:
    """Yields (topic, finding) lines, and raises any error that the real launch would.

    Returns the seconds that training will take, if they are known.
    """
    check_sizes(job.experiment)
    train, widths = job.experiment.settings.train, job.experiment.objective.widths
    tokens, flops = train.batch_size * sum(widths), training_flops(job)
    yield "devices", mesh.describe()
    yield "model", f"{job.experiment.model_name}, {count(parameters(job.model)):,} parameters"
    yield "tokens", f"{tokens * train.steps:,} in {train.steps:,} steps of {tokens:,}"
    yield "data", job.batches.describe(train.steps)
    yield "FLOPs", f"{flops:.2e} for training, {flops / train.steps:.2e} a step"
    job.check_devices()
    if not mesh.target():
        job.require_sound_mixer()
        job.try_metrics(job.inheritance()[0])
    elif job.parent and job.parent.source:
        yield (
            "note",
            "The weights of train.init_from are not read, since the target would hold them.",
        )
    step, used = job.compiled_step
    yield "training", backends.in_words(used)
    if step:
        yield "", _memory(planned_bytes(step) * job.stepper.parts)
    if job.stepper.parts > 1:
        yield "", f"each batch is split over {job.stepper.parts} cores"
    training = duration.of_training(job)
    yield "time", f"{training}" + ("" if training.seconds is None else "; evaluation is extra")
    yield from _evaluations(
        job.variants if job.request.is_scored else (), job.plan, backends.in_words(used)
    )
    return training.seconds


def dry_evaluation(loaded: LoadedModel, plan: Plan, checkpoints: int) -> Iterator[Line]:
    """The lines of `posemb eval --dry-run`, which reads no weights."""
    experiment = loaded.variants[0].experiment
    model = experiment.abstract_model()
    yield "devices", mesh.describe()
    yield "model", f"{experiment.model_name}, {count(parameters(model)):,} parameters"
    tokens = flops = 0
    for variant in loaded.variants:
        model = variant.experiment.abstract_model()
        for _, examples in scorable(model, plan):
            tokens += checkpoints * len(examples) * sum(examples.widths)
            flops += checkpoints * len(examples) * model.flops(*examples.widths)
    yield "tokens", f"{tokens:,} to read once; controls and generation are extra"
    yield "FLOPs", f"{flops:.2e} for that"
    if mesh.target():
        yield "time", str(duration.on_target(flops, experiment.model_config))
    dtypes = {variant.experiment.settings.model.dtype for variant in loaded.variants}
    is_halved = isinstance(loaded.origin, Published) and dtypes == {"bfloat16"}
    yield from _evaluations(loaded.variants, plan, dtype="bfloat16" if is_halved else "float32")


def _evaluations(
    variants: Sequence[Variant], plan: Plan, seen: str = "", dtype: str = "float32"
) -> Iterator[Line]:
    """`seen` names the backends of earlier lines, and `dtype` is that of the stored weights."""
    for variant in variants:
        name, experiment = " ".join(filter(None, ["evaluation", variant.name])), variant.experiment
        for words, lengths in backends_by_length(experiment, plan).items():
            yield name, f"at {', '.join(map(str, lengths))}: {words}"
            name, seen = "", seen + words
        yield from _memory_at_longest(experiment, plan, dtype)
    yield from (("note", note) for note in _limits("cudnn" in seen))


def _memory_at_longest(experiment: Experiment, plan: Plan, dtype: str) -> Iterator[Line]:
    """Compiles the scoring of the longest examples, at the largest batch that fits."""
    model, settings = experiment.abstract_model(), experiment.settings
    if not (scored := list(scorable(model, plan))):
        return
    length, examples = max(
        scored, key=lambda one: (sum(one[1].widths), one[1].batch(0, 1).targets.size)
    )
    scorer = Scorer(model, settings.eval.memory_mib, settings.train.fsdp)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), parameters(model))
    like = mesh.like_weights(shapes, settings.train.fsdp)
    for rows in scorer.rows_to_try(examples):
        batch = scorer.placed(examples, 0, rows * scorer.groups)
        if not (program := device.compiled(scorer.score, like, batch)):
            return  # this target has no compiler
        if planned_bytes(program) <= mesh.device_bytes():
            break
    yield "", f"at {length}, {rows} at a time: {_memory(planned_bytes(program))}"


def _memory(peak: int) -> str:
    room = mesh.device_bytes()
    verdict = "fits" if peak <= room else "does not fit, so its rows would say out_of_memory"
    return f"peak {peak / 2**30:,.2f} GiB of {room / 2**30:,.1f} per device: {verdict}"


def _limits(cudnn: bool) -> Iterator[str]:
    target = mesh.target()
    if target is None:
        return
    if not target.compiles:
        reached = "lowered only" if device.platform() == "tpu" else "traced only"
        yield f"The programs were {reached}: no compiler has checked their memory or kernels."
        if target.capability:
            yield f"Compiling for a GPU needs JAX's CUDA plugin. {targets.INSTALL}"
    elif cudnn:
        yield "cuDNN cannot be compiled without a GPU, so the next backend in line stood in for it."
    yield "On the device, a kernel must still match dense attention before it is used."
