"""What training and evaluation write into a label or a variant is read back as it was."""

from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st

from posemb.config.resolve import resolve
from posemb.report.keys import parse, titles_of
from posemb.runs.labels import label_of
from posemb.runs.provenance import Origin
from posemb.runs.variants import text_variant, variants_of
from tests.helpers import METHOD, OPTION, SMALL

# The words that these strings are made of, and so those most likely to be misread inside a name.
WORDS = [
    " ",
    "a",
    "2",
    ":",
    "é",
    "\n",
    "\udce9",
    " #",
    " → ",
    " step=2",
    " split=b",
    " start_token",
]
NAMES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map("".join)
FILES = st.lists(NAMES | st.just(" eval_source="), min_size=1, max_size=2).map("".join)
OPTIONS = st.fixed_dictionaries(
    {}, optional={"base": st.floats(2, 1e3), "rotary_percentage": st.just(0.5)}
)


def prefixed(options):
    return {OPTION + name: value for name, value in options.items()}


@given(st.sampled_from(["rope", "streaming"]), OPTIONS, st.booleans(), st.booleans(), NAMES)
def test_a_label_gives_back_its_name_and_options(method, options, tuned, extended, parent):
    experiment = resolve(SMALL | {METHOD: method, "model.window": 4} | prefixed(options))
    origin = Origin(parent, parent, "") if tuned else None
    key = parse(label_of(experiment, SimpleNamespace(fingerprint="f"), origin, [1] * extended))
    assert key.options == set(options)
    chosen = [f"{name}={value}" for name, value in options.items()]
    marks = ["fine-tuned"] * tuned + ["extended"] * extended
    assert sorted(key.name.split(" ")) == sorted([method, *chosen, *marks])
    assert parse(f"{parent} #0123abcd").name == parent  # a published model's, from its folder


@example(name="a step=2", options={}, step=4, source="a step=2", split="test", start=True)
@example(
    name=None, options={}, step=None, source="a step=2 eval_source=b", split="test", start=False
)
@given(
    name=st.none() | NAMES,
    options=OPTIONS,
    step=st.none() | st.integers(0, 10**6),
    source=st.none() | FILES | FILES.map("tfds:{}".format),
    split=st.sampled_from(["test", "validation"]),
    start=st.booleans(),
)
def test_a_variant_gives_back_its_changes_step_and_text(name, options, step, source, split, start):
    trained = resolve(SMALL)
    listed = {f"eval.variants.{name}.model.window": 4} if name else {}
    changes = variants_of(resolve(SMALL | prefixed(options) | listed), trained.settings.model)[
        -1
    ].name
    text = text_variant(
        SimpleNamespace(
            data=SimpleNamespace(eval_source=source, eval_split=None, start_token=False),
            eval=SimpleNamespace(split=split, start_token=start, task_options={}, only_source=None),
        )
    )
    own = [changes] * bool(changes) + [f"step={step}"] * (step is not None)
    key = parse("rope #1", " ".join(own + text))
    assert (key.changes, key.step) == (changes, step)
    assert key.text == (" ".join(text) if source else "")
    assert key.without_text == " ".join(own if source else own + text)


def test_a_title_gives_the_original_length_only_if_it_is_not_the_training_length():
    keys = [parse("rope #1", f"yarn factor=4.0 original_length={n}") for n in (64, 32)]
    titles = titles_of([{"run_key": key, "train_length": 64} for key in keys])
    assert [titles[key].short for key in keys] == [
        "rope → yarn factor=4.0",
        "rope → yarn factor=4.0 original_length=32",
    ]
    assert titles[keys[0]].full == "rope → yarn factor=4.0 original_length=64"
