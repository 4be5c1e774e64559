"""From files to a working model."""
