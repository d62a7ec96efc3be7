"""A pipeline's outputs as a file: `whole`, or a chunk of `rows` at a time, as a job writes them."""
