"""A pipeline's weights and optimizer state: loading, saving, snapshots and recovery."""
