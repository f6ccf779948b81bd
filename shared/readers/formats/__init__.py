"""One decoder for each chip file format."""
