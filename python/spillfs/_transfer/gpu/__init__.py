"""Transfers of CUDA memory."""
