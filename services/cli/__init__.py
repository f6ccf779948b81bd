"""The `rangeline` command."""
