"""The text model within a Gemma 3 that also reads images, as those of 4B and more do."""

import re

from posemb.config.declaring import Flat
from posemb.pretrained.families import gemma3_text
from posemb.pretrained.fields import Fields

PREFIX, START, END = gemma3_text.PREFIX, gemma3_text.START, gemma3_text.END
IMAGE_FIELDS = (
    *("vision_config", "mm_tokens_per_image"),
    *("boi_token_index", "eoi_token_index", "image_token_index"),
)
# The published order of the prefixes, and that of transformers' own modules.
TEXT = re.compile(r"^(model\.)?language_model\.(model\.)?")
IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
sources = gemma3_text.sources


def settings(fields: Fields) -> Flat:
    fields.ignore(*IMAGE_FIELDS)
    text = fields.section("text_config", model_type="gemma3_text")
    text.only("model_type", "gemma3_text")
    text.only("final_logit_softcapping", None)  # with images, transformers would ignore a cap
    text.only("tie_word_embeddings", tied := fields.get("tie_word_embeddings", bool, True))
    return gemma3_text.settings(text) | {"tie_embeddings": tied}


def text_name(stored: str) -> str | None:
    return None if IMAGES.match(stored) else TEXT.sub("", stored)
