"""The wire format: messages and nested values as frames of bytes."""
