"""`snapshot_every`: snapshots of a split model, and the way back to one after a lost worker."""
