"""An export for each kind of tokenizer, in the formats that can carry it."""

import shutil

from posemb.cli.main import main
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.pretrained import export
from posemb.runs.loading import load
from tests.pretrained.checkpoints import FIXTURES, copy_of
from tests.pretrained.exports import LLAMA, NEOX, random_model

TOKENIZERS = FIXTURES / "tokenizers"
FORMATS = {"llama": LLAMA, "gpt_neox": NEOX}
# For weights that posemb trained from the start.
OWN = (
    *("bytes", "characters", "words", "bpe", "unigram", "wordpiece"),
    *("sentencepiece_bpe", "sentencepiece_unigram", "sentencepiece_words"),
    *("sentencepiece_newline", "chat_json"),
)
# A published model's, with a chat template and generation settings.
PUBLISHED = [
    ("chat_json", "llama"),
    ("chat_json", "gpt_neox"),
    ("chat_sentencepiece", "llama"),
    *((f"merges_{name}", "gpt_neox") for name in ("gpt2", "neox", "qwen2")),
]
CASES = [
    *(f"own-{kind}-{family}" for kind in OWN for family in FORMATS),
    *(f"published-{kind}-{family}" for kind, family in PUBLISHED),
]
TEXTS = ("The ferry leaves at 1962, don't\n\n  they?", "the cafe\u0301 \u8bed\tthe end. ")
MESSAGES = [{"role": "user", "content": "the ferry"}, {"role": "assistant", "content": "at seven"}]
SETTINGS = ("tokenizer_config.json", "generation_config.json")


def checkpoint(kind, family, folder):
    copy_of(family, folder, pad_token_id=3)
    return shutil.copytree(TOKENIZERS / kind, folder, dirs_exist_ok=True)


def exported(case, folder):
    """Writes `out`, and for a published model `source`. Returns posemb's model and tokenizer."""
    origin, kind, family = case.split("-")
    if origin == "published":
        source = checkpoint(kind, family, folder / "source")
        assert main(["export", "--model", str(source), "--out", str(folder / "out")]) == 0
        return load(source)
    spec = kind if kind == "bytes" else str(TOKENIZERS / kind)
    model, flat = random_model(FORMATS[family] | {"data.tokenizer": spec})
    tokenizer = load_tokenizer(spec)
    start, end = tokenizer.specials.start, tokenizer.specials.end
    export(model, flat, tokenizer, folder / "out", start, [] if end is None else [end])
    return model, tokenizer
