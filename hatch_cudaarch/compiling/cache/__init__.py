"""Reuse the objects of earlier builds. docs/build-speed.md says what a key covers."""
