"""Hugging Face checkpoints, in and out, with no PyTorch, no pickle and no remote code."""

from posemb.pretrained.checkpoint import Checkpoint, open_checkpoint
from posemb.pretrained.exporting import check_export, export
from posemb.pretrained.files import is_checkpoint

__all__ = ["Checkpoint", "check_export", "export", "is_checkpoint", "open_checkpoint"]
