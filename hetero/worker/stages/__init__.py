"""Running a worker's stages forward and backward."""
