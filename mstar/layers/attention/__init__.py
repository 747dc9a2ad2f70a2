"""Attention behind one interface: FlashInfer on CUDA, and PyTorch SDPA everywhere."""
