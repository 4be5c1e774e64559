"""What the user asked for: the hook's table in pyproject.toml, and the environment."""
