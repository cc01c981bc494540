"""Python bytecode to graphs, with guards and graph breaks."""
