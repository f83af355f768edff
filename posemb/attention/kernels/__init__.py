"""Fused attention for accelerators: cuDNN, our own Pallas kernel for GPUs, and splash for TPUs."""
