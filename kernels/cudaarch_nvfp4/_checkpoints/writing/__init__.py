"""From a converted model to a compressed-tensors checkpoint."""
