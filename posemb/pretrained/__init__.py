"""Hugging Face checkpoints, in and out, with no PyTorch, no pickle and no remote code."""

from posemb.pretrained.checkpoint import Checkpoint, open_checkpoint
from posemb.pretrained.exporting import export
from posemb.pretrained.files import is_checkpoint

__all__ = ["Checkpoint", "export", "is_checkpoint", "open_checkpoint"]
