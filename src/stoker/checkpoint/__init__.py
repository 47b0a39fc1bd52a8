"""Finding and reading model folders: configs and weights."""
