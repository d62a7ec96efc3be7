"""What a spec shows before anything runs: shapes, faults and sizes, on the meta device."""
