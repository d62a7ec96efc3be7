"""A module's `compile`. Importing its files loads torch's compiler, which takes seconds."""
