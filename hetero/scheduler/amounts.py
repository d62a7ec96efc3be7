"""Sizes and times as people read them."""

_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB")


def in_bytes(size: float) -> str:
    """Such as "512 B" or "1.5 GiB"."""
    power = min((max(int(size), 1).bit_length() - 1) // 10, len(_UNITS))
    return f"{size / 1024**power:,.1f} {_UNITS[power - 1]}" if power else f"{size:.0f} B"


def in_ms(seconds: float) -> str:
    return f"{seconds * 1000:,.3f} ms"
