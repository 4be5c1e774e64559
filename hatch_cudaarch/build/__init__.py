"""From a project's settings to checked libraries. Nothing here knows of Hatch."""
