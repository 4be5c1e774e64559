"""Modules whose weights are NVFP4."""
