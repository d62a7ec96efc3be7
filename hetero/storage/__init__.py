"""What is kept on disk: checkpoints, tensor files, snapshots and the journal."""
