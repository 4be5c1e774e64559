"""Choose and launch the kernel for a product of tokens and packed weights. Nothing here needs torch."""
