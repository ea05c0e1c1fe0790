"""The files that a run leaves: its folder, checkpoint and predictions."""
