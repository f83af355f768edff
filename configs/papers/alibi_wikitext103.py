"""WikiText-103 at 512 words, as in table 2 of ALiBi (Press et al. 2022, arXiv 2108.12409).

    posemb train --config configs/papers/alibi_wikitext103.py:FOLDER --workdir runs/wikitext
    posemb eval --workdir runs/wikitext --config.eval.split=test \
        --config.data.eval_source=FOLDER/wiki.test.tokens

FOLDER holds the word-level files, such as wiki.train.tokens. Training ends with the table's test:
perplexity per word on the validation split, in blocks that do not overlap and that run across
articles. The second command scores the test split. The paper's figures for validation:

    length   sinusoidal    rope   relative (T5)   alibi
       512        20.05   20.07           19.65   19.73
     1,012        43.54   21.37           18.79   18.73
     3,512       178.97   35.54           22.91   18.40
    15,512       406.01   79.25   out of memory   18.31

Set model.position_embedding_type for the other columns. With sinusoidal, also set
model.position_options.scale_tokens=false, since model.embedding_scale already scales the tokens.
With relative, set model.position_options.gain=1, as T5 has; at this length the buckets are T5's.

Training reads 21 billion tokens and takes 6.1e19 FLOPs. It has been run only at a tiny size, so no
time or memory is known. Check yours with --dry-run, and raise train.micro_batches if it must be.

Expect the paper's order of methods, but not its numbers, because of these departures:
- We tie one full embedding to a full softmax, where the paper has adaptive inputs and an adaptive
  softmax. That makes 476 million parameters in place of 247 million.
- We have a norm after the last layer, and the paper has none.
- The paper also has dropout of 0.1 on activations and 0.2 in the adaptive softmax.
- Weights start by posemb's rule and not by fairseq's, and we compute in bfloat16, not float16.
- The batch of 144 rows is the authors' 9,216 tokens a GPU on 8 GPUs, which their 205 epochs imply.
- We score the last checkpoint, and they the one that is best on validation.
- A split's first token is not scored, so validation has 217,645 targets in place of 217,646.
"""

import posemb


def get_config(folder="wikitext-103"):
    config = posemb.default_config()
    config.data.source = f"{folder}/wiki.train.tokens"
    config.data.validation_source = f"{folder}/wiki.valid.tokens"
    config.data.test_documents = 0
    config.data.tokenizer = "whitespace"
    config.model.position_embedding_type = "alibi"
    config.model.width = 1024
    config.model.layers = 16
    config.model.heads = 8
    config.model.activation = "relu"
    config.model.biases = "all"
    config.model.tie_embeddings = True
    config.model.embedding_scale = 32.0
    config.model.dropout = 0.3
    config.model.attention_dropout = 0.1
    config.model.dtype = "bfloat16"
    config.train.length = 512
    config.train.batch_size = 144
    config.train.steps = 286_000
    config.train.optimizer = "sgd"
    config.train.optimizer_options = {"momentum": 0.99, "nesterov": True}
    config.train.learning_rate = 1.0
    config.train.warmup_steps = 16_000
    config.train.final_rate_fraction = 1e-4
    config.train.weight_decay = 0.0
    config.train.clip_norm = 0.1
    config.train.log_every = 100
    config.train.validate_every = 1400
    config.train.validation_targets = 131_072
    config.train.checkpoint_every = 2800
    config.eval.split = "validation"
    config.eval.protocols = ("nonoverlapping",)
    config.eval.targets = 0
    config.eval.position_windows = 8
    config.eval.lengths = (512, 1012, 3512, 15_512)
    return config
