"""Gather the files that the hook adds to a wheel, with its tag and its requirements."""
