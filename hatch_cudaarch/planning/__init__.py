"""Decide what to build, from the settings, the list of GPUs and the toolchain. Nothing is compiled here."""
