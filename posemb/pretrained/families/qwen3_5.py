"""The text model within a Qwen3.5 that also reads images, as the published ones do."""

from posemb.config.declaring import Flat
from posemb.pretrained.families import qwen3_5_text
from posemb.pretrained.fields import Fields

PREFIX, START, END = qwen3_5_text.PREFIX, qwen3_5_text.START, qwen3_5_text.END
IMAGE_FIELDS = (
    *("vision_config", "image_token_id", "video_token_id"),
    *("vision_start_token_id", "vision_end_token_id"),
)
sources, mixer_sources = qwen3_5_text.sources, qwen3_5_text.mixer_sources
text_name = qwen3_5_text.text_name


def settings(fields: Fields) -> Flat:
    fields.ignore(*IMAGE_FIELDS)
    text = fields.section("text_config", model_type="qwen3_5_text")
    text.only("model_type", "qwen3_5_text")
    text.only("tie_word_embeddings", tied := fields.get("tie_word_embeddings", bool, False))
    return qwen3_5_text.settings(text) | {"tie_embeddings": tied}
