"""Reading bodies and encoding answers: the parts that /v1 and /v2 share."""
