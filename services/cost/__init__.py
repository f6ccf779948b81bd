"""The cost service, which estimates and compares model costs and plans placements."""
