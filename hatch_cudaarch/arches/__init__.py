"""From a request to targets. Nothing here needs a compiler."""
