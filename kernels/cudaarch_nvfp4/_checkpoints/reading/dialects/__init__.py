"""The keys and conventions of each tool that writes checkpoints."""
