"""Reading bodies and writing replies: the parts that /v1, /v2 and the express lane share."""
