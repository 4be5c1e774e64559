"""The registry, and the way from a list of GPUs to targets. Nothing here needs a compiler."""
