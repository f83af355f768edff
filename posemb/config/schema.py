"""Every config key, with its type, limits, default, meaning and when it may change.

The manual is generated from it. It loads without JAX, so that a mistyped key is refused at once,
and any layer may import it. `declaring` explains the marks, and `rules` relates keys to each other.
"""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import Field

from posemb.config.declaring import Change, Flat, For, Section
from posemb.config.values import Weights

INT32 = 2**31 - 1
LONGEST = 1 << 24  # past this, float32 no longer tells neighbouring distances apart
MOST_IDS = 1 << 28

POSITIVE, NATURAL, RATE = Field(gt=0), Field(ge=0), Field(ge=0, lt=1)
# No run could finish at these limits, and memory usually sets a lower one.
SIZE, WIDE = Field(gt=0, le=1 << 20), Field(gt=0, le=MOST_IDS)
LENGTH, SPAN = Field(gt=0, le=LONGEST), Field(gt=0, le=INT32)
# Norms square what a scale multiplies, so it needs less than float32's whole range.
SCALE, CAP = Field(ge=1e-6, le=1e6), Field(ge=1e-6)
Lengths = Annotated[
    tuple[Annotated[int, LENGTH], ...],
    Field(min_length=1),
    pydantic.AfterValidator(lambda lengths: tuple(sorted(set(lengths)))),
]

BUILTIN, BYTES = "builtin", "bytes"
STACKS = ("encoder", "decoder")
TEXT = ("causal_lm", "prefix_lm", "masked_lm", "continuation", "span_corruption")
CORPUS = (*TEXT, "pairs")
Architecture = Literal["decoder", "encoder_decoder", "encoder"]
ObjectiveName = Literal[
    "causal_lm", "prefix_lm", "masked_lm", "span_corruption", "continuation", "pairs", "task"
]
Alignment = Literal["after_source", "aligned"]
Rows = Literal["auto", "documents", "lines"]
SplitBy = Literal["hash", "size"]
TokenType = Literal["uint16", "uint32", "int32", "int64"]
_BACKEND_FILES = pkgutil.iter_modules([str(Path(__file__).parents[1] / "attention" / "backends")])
BACKENDS = ("auto", *(file.name for file in _BACKEND_FILES if not file.name.startswith("_")))
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[BACKENDS]


class Hyperparameters(Section):
    """The `model` keys that layers read, through `ModelConfig`."""

    width: Annotated[int, SIZE] = 128
    """Channels of the residual stream."""
    layers: Annotated[int, Field(gt=0, le=10_000)] = 2
    """Blocks in each stack."""
    heads: Annotated[int, SIZE] = 4
    """Attention heads. They must divide the width, unless `model.head_width` is set."""
    kv_heads: Annotated[int | None, SIZE] = None
    """Heads of keys and values. Fewer than `model.heads` gives grouped-query attention."""
    head_width: Annotated[int | None, SIZE] = None
    """Channels of each head. Unset, it is the width divided by the heads."""
    feed_forward_width: Annotated[int | None, WIDE] = None
    """Hidden channels of the feed-forward layer, or of each expert. Unset, it is four times the
    width, also for gated activations."""
    norm: Literal["layer", "layer_no_bias", "rms"] = "layer"
    """LayerNorm with or without a bias, or RMSNorm."""
    norm_epsilon: Annotated[float, Field(ge=1e-20, le=1e6)] = 1e-5
    """What a norm adds to the variance."""
    norm_placement: Literal["pre", "post", "sandwich", "output", "deep"] = "pre"
    """Where the norms stand in a block. `deep` is DeepNorm."""
    activation: Literal["gelu", "gelu_exact", "relu", "swiglu", "geglu"] = "gelu"
    """`gelu` and `geglu` use the tanh approximation."""
    biases: Literal["none", "qkv", "not_qkv", "all"] = "none"
    """The linear layers that have a bias. The output matrix, router and experts never do."""
    parallel_residual: bool = False
    """Every branch reads the block's input through its own norm, as in GPT-NeoX."""
    qk_norm: bool | Literal["all_heads"] = False
    """Normalises each head's queries and keys before the position method sees them. `all_heads`
    normalises all heads together, as in OLMo 2. `scale_invariant` turns it on by default."""
    kv_shift: Literal["keys", "keys_and_values", "gated"] | None = None
    """Mixes each key, or each key and value, with the one before it. `gated` mixes both by shares
    that each token chooses, as in FoX Pro."""
    output_gate: bool | Literal["normed"] = False
    """Multiplies attention's output by a sigmoid of its input, as in Qwen3.5. `normed` first
    normalises each head, as in FoX Pro."""
    copy_head: bool = False
    """Mixes a decoder's prediction with the tokens that followed similar states earlier in the
    input. For the position method and the masks, it is one more layer of attention."""
    mixer_layers: str | None = None
    """A repeating pattern that gives each layer the mixer (`M`) or attention (`A`). Unset, it is
    `MMMA`, or in a shallower model all but the last layer have the mixer."""
    dropout: Annotated[float, RATE, Change.FINE_TUNING] = 0.0
    """Dropout on the embeddings and on each branch's output."""
    attention_dropout: Annotated[float, RATE, Change.FINE_TUNING] = 0.0
    """Dropout on attention weights. It needs the slower `strips` backend."""
    tie_embeddings: bool = False
    """Uses the token embedding as the output matrix too."""
    output_scale: Annotated[float, SCALE] = 1.0
    """Multiplies the final states before the output matrix. T5's is 1/√width."""
    embedding_norm: bool = False
    """Adds a norm after the token and position embeddings, as in BERT and BLOOM."""
    attention_scale: Annotated[float | None, SCALE, Change.FINE_TUNING] = None
    """Multiplies the product of query and key. Unset, it is 1/√head_width."""
    clip_qkv: Annotated[float | None, POSITIVE] = None
    """Clips queries, keys and values to plus or minus this after their projections, as in MPT."""
    attention_softcap: Annotated[float | None, CAP] = None
    """A soft cap on attention's logits. Gemma 2's is 50."""
    learned_sinks: bool = False
    """Lets each head learn to attend to nothing, as in gpt-oss."""
    output_softcap: Annotated[float | None, CAP] = None
    """A soft cap on the output logits. Gemma 2's is 30."""
    embedding_scale: Annotated[float, SCALE] = 1.0
    """Multiplies the token embeddings on the way in, but not a tied output matrix. Gemma's is
    √width."""
    residual_scale: Annotated[float, SCALE] = 1.0
    """Multiplies each branch's output before the residual sum, as in Granite."""
    experts: Annotated[int | None, Field(ge=2, le=1 << 20)] = None
    """Makes every feed-forward layer a mixture of this many experts."""
    active_experts: Annotated[int | None, SIZE] = None
    """Experts for each token. Unset, it is 2."""
    balance_weight: Annotated[float | None, Field(ge=0, le=1e6), Change.FINE_TUNING] = None
    """The weight of the experts' load-balancing loss. Unset, it is 0.01."""
    attention_backend: Annotated[BackendName, Change.ANY_TIME] = "auto"
    """The code that computes attention. `auto` takes the first that suits the device and the
    method."""
    sequence_shards: Annotated[int, SIZE, Change.ANY_TIME] = 1
    """Splits each row over this many devices, in training and in evaluation."""
    remat: Annotated[bool, Change.RESUMING] = False
    """Recomputes each block in the backward pass, to save memory."""
    enhanced_mask_decoder: Annotated[bool | None, For(("masked_lm",), False)] = None
    """Adds DeBERTa's enhanced mask decoder, for `masked_lm`."""
    cross_position: Alignment | None = None
    """Applies the method in cross-attention too, with the target placed after its source or beside
    it."""
    # A variant's name lists these in this order, and stored rows are keyed by that name.
    window: Annotated[int | None, SPAN, Change.VARIANT] = None
    """A token sees only keys that are nearer than this, so the window counts the token itself.
    Without a causal mask it reaches both ways."""
    window_layers: Annotated[Literal["all", "even", "odd"] | str, Change.VARIANT] = "all"
    """The layers that have the window, counted from 0. Besides the choices, it takes a repeating
    pattern of local and global layers, such as Gemma 3's `LLLLLG`."""
    sinks: Annotated[int | None, Field(ge=0, le=INT32), Change.VARIANT] = None
    """This many first tokens of a document stay visible outside the window or the blocks. Unset,
    there are none, or 4 with `streaming`."""
    mask_block: Annotated[int | None, SPAN, Change.VARIANT] = None
    """A token sees its own block of this size and the one before, as in the xPos paper. Without a
    causal mask it also sees the one after."""
    global_window: Annotated[int | None, SPAN, Change.VARIANT] = None
    """A window for the layers that `model.window_layers` leaves global. `eval.mask` sets it."""
    position_layers: Annotated[str | None, Change.VARIANT] = None
    """A repeating pattern that gives each layer the method (`M`), plain RoPE (`R`) or no position
    term (`N`). SmolLM3's is `MMMN`, and Gemma 3's is `RRRRRM`."""
    plain_rope_base: Annotated[float | None, POSITIVE, Change.VARIANT] = None
    """The RoPE base of the `R` layers."""
    dtype: Annotated[Literal["float32", "bfloat16"], Change.VARIANT] = "float32"
    """The type of matrix products. Trained weights, the residual stream, angles, biases, the
    softmax and the loss stay float32."""
    matmul_precision: Annotated[
        Literal["highest", "tensorfloat32", "bfloat16"] | None, Change.VARIANT
    ] = None
    """How an accelerator multiplies float32 matrices. Unset, a float32 model uses `highest`."""

    @property
    def depth(self) -> int:
        """The layers that the position method and the masks count. A copy head is the last."""
        return self.layers + self.copy_head

    @property
    def attention_blocks(self) -> list[int]:
        """The numbers of the blocks that have no mixer."""
        pattern = self.mixer_layers or "A"
        return [n for n in range(self.layers) if pattern[n % len(pattern)] == "A"]

    @property
    def attention_layers(self) -> list[int]:
        """The same with the copy head."""
        return [*self.attention_blocks, *range(self.layers, self.depth)]

    def letter(self, pattern: str, layer: int) -> str:
        """What a pattern of windows or of position terms, repeated over the blocks, gives a layer.

        A copy head is global and has the method, unless the pattern has a letter for it.
        """
        if layer == self.layers and len(pattern) < self.depth:
            return next((letter for letter in "GM" if letter in pattern), pattern[0])
        return pattern[layer % len(pattern)]

    def letters(self, pattern: str) -> str:
        """The same for all layers that attend."""
        return "".join(self.letter(pattern, n) for n in self.attention_layers)


class Stack(Section):
    position_embedding_type: str | None = None
    """This stack's method. Unset, it follows `model.position_embedding_type`."""
    position_options: dict[str, Any] = {}
    """An option of this stack's method. A stack that follows `model` also takes the options
    there."""


class Choice(NamedTuple):
    """A stack's method. A wrapper's inner options have dotted names, as in `inner_options.base`."""

    spec: str
    options: Flat


class Model(Hyperparameters):
    """The architecture and the position method."""

    preset: str | None = None
    """A published architecture or a layer pattern. Keys that you set override it."""
    architecture: Architecture = "decoder"
    """In an encoder-decoder, each stack has the sizes below."""
    vocabulary_size: Annotated[int | None, WIDE] = None
    """Rows of the embedding, if there should be more than the tokenizer and the objective need."""
    position_embedding_type: Annotated[str, Change.VARIANT] = "rope"
    """The position method: a built-in name, `FILE.py:Class` or `module:Class`."""
    position_options: Annotated[dict[str, Any], Change.VARIANT] = {}
    """An option of the position method. `posemb methods` lists them."""
    mixer: str | None = None
    """A layer that takes attention's place in a decoder: `gated_deltanet`, `kda`, `mamba2`, or your
    own as `FILE.py:Class`."""
    mixer_options: dict[str, Any] = {}
    """An option of the mixer. `posemb mixers` lists them."""
    encoder: Annotated[Stack, Change.VARIANT] = Stack()
    decoder: Annotated[Stack, Change.VARIANT] = Stack()

    def follows(self, stack: str) -> bool:
        """Whether the stack uses `position_embedding_type`, having no type of its own."""
        return getattr(self, stack).position_embedding_type is None

    def choice(self, stack: str) -> Choice:
        own = getattr(self, stack)
        if self.follows(stack):
            return Choice(
                self.position_embedding_type, self.position_options | own.position_options
            )
        return Choice(own.position_embedding_type, own.position_options)

    @property
    def choices(self) -> dict[str, Choice]:
        """The method of each stack that this architecture has."""
        return {stack: self.choice(stack) for stack in self.architecture.split("_")}


class Data(Section):
    """What the model reads."""

    source: Annotated[str, Change.MOVED] = BUILTIN
    """A file, a folder or a glob of text or token ids, `hf:NAME`, `tfds:NAME`, `task:NAME`, or
    `builtin` for Python's standard library."""
    sources: Annotated[Weights | None, For(TEXT), Change.MOVED] = None
    """Mixes several sources in place of `data.source`. It maps each to its weight, as in
    `{"books": 3, "code": 1}` or, as a flag, `books=3,code=1`."""
    long_weight: Annotated[float | None, POSITIVE, For(TEXT)] = None
    """Within each source, trains on the tokens of long documents this many times as often as on
    the others."""
    long_length: Annotated[int | None, SPAN, For(TEXT)] = None
    """The fewest tokens of a long document, for `data.long_weight`. Unset, it is enough to fill a
    training window."""
    splice: Annotated[float | None, Field(gt=0, le=1), For(("causal_lm",))] = None
    """The share of training rows whose first half is replaced by the earlier passage that is most
    like their second half, to teach copying."""
    splice_reach: Annotated[int | None, LENGTH, For(("causal_lm",))] = None
    """How many tokens back `data.splice` looks for that passage. Unset, it is 16 times
    `train.length`."""
    token_type: Annotated[TokenType | None, For(TEXT), Change.MOVED] = None
    """The integer type of token files that have no header. Unset, it is `uint16`, or `uint32` for a
    vocabulary of over 65,536."""
    eval_source: Annotated[str | None, For(CORPUS), Change.ANY_TIME] = None
    """Text or pairs to evaluate on in place of the test split."""
    split: Annotated[str | None, Change.MOVED] = None
    """The split of a dataset on the Hub or in TFDS, which also takes a slice such as `train[:10%]`.
    Unset, it is `train`."""
    eval_split: Annotated[str | None, Change.ANY_TIME] = None
    """The same for `data.eval_source`. Unset, it is `test`."""
    validation_source: Annotated[str | None, For(CORPUS), Change.MOVED] = None
    """Text or pairs to use as the validation split."""
    validation_split: Annotated[str | None, Change.MOVED] = None
    """The same for `data.validation_source`. Unset, it is `validation`."""
    data_dir: Annotated[str | None, Change.MOVED] = None
    """The folder of TFDS datasets. Unset, it is `$TFDS_DATA_DIR` or `~/tensorflow_datasets`."""
    text_key: Annotated[str | None, For(TEXT), Change.MOVED] = None
    """The key, column or feature that holds a document. Unset, it is `text`."""
    eval_text_key: Annotated[str | None, For(TEXT), Change.ANY_TIME] = None
    """The same for `data.eval_source`, if it differs."""
    encoding: Annotated[str | None, Change.MOVED] = None
    """The encoding of files that have no byte-order mark. Unset, it is UTF-8."""
    rows: Annotated[Rows | None, For(TEXT, "auto"), Change.MOVED] = None
    """Whether the records of a file are `documents`, or the `lines` of one document. Unset, it is
    `auto`, which joins them if they keep their line endings and many are blank, as in WikiText."""
    split_by: Annotated[SplitBy | None, For(TEXT, "hash")] = None
    """How documents are held out: by a `hash` of each, or at even steps of rank by `size`, which
    any added file shifts. Unset, it is `hash`."""
    overlap: Annotated[Literal["skip", "score"] | None, For(CORPUS, "skip"), Change.ANY_TIME] = None
    """What evaluation and validation do with passages that were trained on. Unset, it is `skip`.
    Use `score` to compare with figures that others measured on the whole of a benchmark."""
    test_documents: Annotated[int | None, NATURAL, For(CORPUS)] = None
    """Documents, or distinct sources of pairs, held out for the test. Unset, it is about a tenth of
    them, more in a small corpus, and at most 10,000."""
    validation_documents: Annotated[int | None, POSITIVE, For(CORPUS)] = None
    """The same for validation, which needs at least 1."""
    tokenizer: Annotated[str, Change.MOVED] = BYTES
    """`bytes`, `characters`, `words`, `whitespace`, `bpe`, `unigram`, `wordpiece`, a path, or
    `hf:NAME`."""
    vocabulary_size: Annotated[int | None, Field(ge=2, le=1 << 22)] = None
    """The most tokens that `words`, `bpe`, `unigram` or `wordpiece` may have. Unset, it is
    8,192."""
    max_tokens: Annotated[int | None, POSITIVE, For(TEXT)] = None
    """Trains on only this many first tokens of each source."""
    packing: Annotated[
        Literal["concatenate", "documents"] | None, For(("causal_lm", "masked_lm"), "concatenate")
    ] = None
    """With `documents`, attention never crosses from one document of a row to the next. Unset, it
    is `concatenate`. It applies to `causal_lm` and `masked_lm`."""
    start_token: bool | None = None
    """Opens every row that a decoder reads with a start token. Unset, it is on for a task and for
    a published model whose tokenizer adds one, and a fine-tuned model follows its parent."""
    special_tokens: Annotated[bool | None, Change.MOVED] = None
    """Reads text that spells one of a loaded tokenizer's special tokens, such as `</s>`, as that
    token. Unset, it is on, and a fine-tuned model follows its parent."""
    cache_dir: Annotated[str | None, Change.ANY_TIME] = None
    """A local folder for tokenised text. Unset, it is `$POSEMB_CACHE_DIR` or
    `~/.cache/posemb/data`."""
    objective: ObjectiveName | None = None
    """What the model predicts. Unset, it follows from the source and the architecture."""
    mask_rate: Annotated[
        float | None, Field(gt=0, lt=1), For(("masked_lm", "span_corruption"), 0.15)
    ] = None
    """The share of tokens that `masked_lm` and `span_corruption` hide. Unset, it is 0.15."""
    mean_span: Annotated[float | None, Field(ge=1), For(("span_corruption",), 3.0)] = None
    """The mean length of a span in `span_corruption`. Unset, it is 3."""
    symbols: Annotated[int | None, Field(ge=2), For(("task",))] = None
    """How many letters a task uses, from 2 to 26. Unset, it is 16."""
    min_length: Annotated[int | None, For(("task",))] = None
    """The shortest problem of a task in training. Unset, it is the shortest that the task has."""
    task_options: dict[str, Any] = {}
    """An option of the task."""
    target_source: Annotated[str | None, For(("pairs",)), Change.MOVED] = None
    """For pairs in parallel files, the targets of `data.source`."""
    eval_target_source: Annotated[str | None, For(("pairs",)), Change.ANY_TIME] = None
    """For pairs in parallel files, the targets of `data.eval_source`."""
    validation_target_source: Annotated[str | None, For(("pairs",)), Change.MOVED] = None
    """For pairs in parallel files, the targets of `data.validation_source`."""
    source_key: Annotated[str | None, For(("pairs",)), Change.MOVED] = None
    """The key, column or feature that holds a pair's source. Unset, it is `source`."""
    target_key: Annotated[str | None, For(("pairs",)), Change.MOVED] = None
    """The key, column or feature that holds a pair's target. Unset, it is `target`."""

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each source that is trained on."""
        return dict(self.sources or [(self.source, 1.0)])

    @property
    def locations(self) -> list[str]:
        """Every source, for training or not."""
        return [*self.weights, *filter(None, (self.validation_source, self.eval_source))]

    @property
    def described(self) -> str:
        return ",".join(f"{name}={weight:g}" for name, weight in self.sources or ()) or self.source


class Train(Section):
    """How the model is trained."""

    init_from: str | None = None
    """A run's folder, `hf:NAME` or a checkpoint's folder to fine-tune. A run also gives its data,
    unless you set `data.source`."""
    length: Annotated[int, LENGTH] = 64
    """Input tokens per row. It is the target's length for `continuation` and pairs, the source's
    for `span_corruption`, and the longest prompt's for a task. When a published model is scored,
    it is the length that the model was last trained at. A new `continuation` model that is given
    neither length gets 16, and then a `train.batch_size` of 64."""
    source_length: Annotated[int | None, LENGTH, For(("continuation", "pairs"))] = None
    """The source's length for `continuation` and pairs. Unset, it is `train.length`."""
    batch_size: Annotated[int, LENGTH] = 16
    """Rows per step, summed over all devices."""
    steps: Annotated[int, Field(ge=0, le=INT32)] = 600
    """Optimiser steps. Raise it later to train a finished run for longer."""
    data_order: Annotated[int | None, Field(ge=0, le=INT32)] = None
    """Which of the seed's orders of examples to train on. Unset, it is 0, or the one after a
    parent run's."""
    micro_batches: Annotated[int, POSITIVE, Change.RESUMING] = 1
    """Accumulates each step's gradient over this many parts of the batch, to save memory."""
    optimizer: str = "adamw"
    """`adamw`, `muon`, `sgd`, or your own as `FILE.py:function`. A new `continuation` model
    defaults to `muon`."""
    optimizer_options: dict[str, Any] = {}
    """An option of the optimiser."""
    learning_rate: Annotated[float, POSITIVE] = 3e-3
    """The peak learning rate. With `train.init_from`, it defaults to a tenth of that run's, or to
    2e-5 for a published model."""
    position_learning_rate: Annotated[float | None, POSITIVE] = None
    """The peak rate of the position method's parameters, if it should differ."""
    warmup_steps: Annotated[int | None, NATURAL] = None
    """Steps of linear warm-up. Unset, they are a tenth of `train.steps`."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up, `cosine` decays at once. `wsd` holds the rate, then decays it linearly."""
    decay_fraction: Annotated[float | None, Field(gt=0, le=1)] = None
    """The share of the steps that `wsd` spends on its decay. Unset, it is 0.2."""
    final_rate_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The last step's learning rate, as a share of the peak."""
    weight_decay: Annotated[float, NATURAL] = 0.1
    """Applies to matrices and token embeddings, and never to norms, biases or position
    parameters."""
    beta1: Annotated[float, RATE] = 0.9
    """The decay rate of Adam's first moment."""
    beta2: Annotated[float, RATE] = 0.95
    """The decay rate of Adam's second moment."""
    clip_norm: Annotated[float, POSITIVE] = 1.0
    """The largest global norm of the gradient."""
    log_every: Annotated[int, POSITIVE, Change.RESUMING] = 10
    """Steps between lines of `metrics.jsonl`."""
    validate_every: Annotated[int, POSITIVE, Change.RESUMING] = 100
    """Steps between validation losses."""
    validation_targets: Annotated[int, POSITIVE, Change.RESUMING] = 16384
    """Tokens scored for each validation loss. For a task, it counts the prompts' tokens."""
    validation_lengths: Annotated[Lengths | None, For((*TEXT, "task")), Change.RESUMING] = None
    """Also logs the validation loss at these lengths. It does not apply to pairs."""
    checkpoint_every: Annotated[int, POSITIVE, Change.RESUMING] = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Annotated[pydantic.PositiveInt | Literal["all"], Change.RESUMING] = 2
    """How many of the newest checkpoints are kept, or `all`. A resumed run may only raise it."""
    parallelism: Annotated[Literal["jit", "pmap"], Change.RESUMING] = "jit"
    """The JAX transformation that spreads a step over several devices."""
    fsdp: Annotated[bool, Change.ANY_TIME] = False
    """Splits the weights and the optimiser's state over the devices."""


class Eval(Section):
    """How the model is scored."""

    lengths: Lengths | None = None
    """The input lengths to score. Unset, they are 1, 2, 4, 8 and 16 times `train.length`, or 1, 2
    and 4 times for a published model."""
    protocols: Annotated[tuple[str, ...] | None, Field(min_length=1)] = None
    """The evaluators to run, by name or as `FILE.py:Class`. Unset, a language model gets
    `fixed_targets`, and another objective all of its own."""
    protocol_options: dict[str, Any] = {}
    """An option of an evaluator. NAME is the evaluator's name, a dot and the option."""
    task_options: dict[str, Any] = {}
    """An option of the task, changed for evaluation alone."""
    save_token_losses: bool = False
    """Keeps every target's loss in `token_losses/`, as Parquet."""
    split: Literal["test", "validation"] = "test"
    """The split to score. Use `validation` while you are still choosing settings."""
    only_source: Annotated[str | None, For(TEXT)] = None
    """Scores the held-out text of just this one of `data.sources`. Unset, that of all is scored
    together."""
    targets: Annotated[int | None, NATURAL, For(TEXT)] = None
    """Tokens scored at each length, rounded up to whole windows. 0 scores all the text. Unset, it
    is 32,768 for a decoder and 8,192 otherwise, or more if 32 of the longest windows score more
    (8 for `nonoverlapping` and `sliding`).
    Pairs are always scored whole."""
    targets_per_window: Annotated[int | None, POSITIVE, For(TEXT[:-1])] = None
    """Tokens scored in each window. Unset, `fixed_targets` scores a quarter of each window, or a
    sixteenth up to the training length, and other protocols a quarter of the shortest length."""
    position_windows: Annotated[int | None, NATURAL, For(("causal_lm",), 64)] = None
    """Windows used for the loss by position, for `causal_lm`. Unset, it is 64. With 0, which is
    a published model's default, that loss is not measured."""
    controls: Annotated[bool | None, For(("causal_lm",))] = None
    """Scores both controls at every longer length, for `causal_lm` with `fixed_targets`. Unset,
    only the swap is scored, and only where it could change the verdict on context."""
    diagnostic_windows: Annotated[int | None, NATURAL, For(("causal_lm",), 0)] = None
    """Windows used for the diagnostics of attention, for `causal_lm`. Unset, there are none. 8 are
    enough for a picture."""
    examples: Annotated[int | None, LENGTH] = None
    """Problems, spans or passages at each length. Unset, it is 256 for a task, 40 for retrieval and
    the forgetting curve, 50 for LongPPL, and 500 for each of RULER's tasks."""
    stride: Annotated[int | None, POSITIVE] = None
    """Tokens between the windows of `sliding`. Unset, it is half the shortest length."""
    start_token: Annotated[bool | None, For(("causal_lm",))] = None
    """Opens every window with the tokenizer's start token, for `causal_lm`. Unset, it follows
    `data.start_token`."""
    mask: Literal["window", "sinks", "block"] | None = None
    """Hides distant keys in evaluation and generation, with sizes that follow the training
    length."""
    variants: dict[str, Any] = {}
    """Scores the same weights again, under the name NAME, with KEY changed. KEY may set the method,
    its options, a mask, `model.dtype` or `model.matmul_precision`."""
    memory_mib: Annotated[int | None, POSITIVE] = None
    """The memory that a batch may take. Unset, it is 96 on a CPU and a quarter of an accelerator's.
    One window is always tried."""


class Wandb(Section):
    """Where curves are logged."""

    mode: Literal["offline", "online", "disabled"] = "offline"
    """If you do not set this key, `WANDB_MODE` in the environment decides."""
    project: str = "posemb"
    """If you do not set this key, `WANDB_PROJECT` in the environment decides."""
    entity: str | None = None
    """The user or team that owns the project."""
    group: str | None = None
    """The runs' group. A sweep uses its folder's name."""


class Settings(Section):
    name: Annotated[str | None, Change.RESUMING] = None
    """The run's name in tables, figures and wandb. Unset, a report shows the method, and the keys
    that you set in which runs differ."""
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    """Decides the initial weights and the order of the batches. It never changes the splits or the
    evaluated targets."""
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    eval: Annotated[Eval, Change.ANY_TIME] = Eval()
    wandb: Annotated[Wandb, Change.ANY_TIME] = Wandb()


KEYS, DEFAULTS = Settings.declared(), Settings()
METHOD, OPTIONS, VARIANTS = (
    "model.position_embedding_type",
    "model.position_options.",
    "eval.variants.",
)
SOURCE, SOURCES = "data.source", "data.sources"  # either takes the place of the other
SWEEP = "sweep."  # `posemb.sweeps` declares these
# Spellings from NeMo and GPT-Neo.
ALIASES = {
    "model.rotary_percentage": OPTIONS + "rotary_percentage",
    "model.seq_len_interpolation_factor": OPTIONS + "seq_len_interpolation_factor",
    "model.axial_pos_emb": OPTIONS + "shape",
}


def change_of(key: str) -> Change:
    return KEYS[Settings.owner(key)].change


def names_source(flat: Flat) -> bool:
    """Whether these keys say what is trained on."""
    return bool(flat.get(SOURCE) or flat.get(SOURCES))


def is_method_key(key: str) -> bool:
    """Whether it chooses a method or sets an option of one, for the model or for one stack."""
    return key.startswith("model.") and (key.endswith("_type") or ".position_options." in key)


def method_key(stack: str) -> str:
    return f"model.{stack}.position_embedding_type"
