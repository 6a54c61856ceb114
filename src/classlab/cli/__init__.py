"""The command layer: the only part that knows Hydra."""
