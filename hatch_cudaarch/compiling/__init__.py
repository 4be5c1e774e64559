"""Turn a plan into verified libraries: make the commands, run them in one pool, and cache the objects."""
