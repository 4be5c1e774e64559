"""Convert whole models."""
