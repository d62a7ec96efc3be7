"""What the user says about a table, where the file alone is ambiguous."""

from dataclasses import dataclass

from hetero.errors import SpecError

# No decoded text holds a lone surrogate, so this one divides nothing.
NO_DELIMITER = "\udfff"

_BY_WORD = {"tab": "\t", r"\t": "\t", "space": " ", "none": NO_DELIMITER}


@dataclass(frozen=True)
class TableOptions:
    """The flags of `hetero run` and `hetero train`. None leaves the matter to the file."""

    header: bool | None = None
    skip_lines: int = 0
    delimiter: str | None = None
    quotes: bool | None = None
    decimal: str | None = None
    keep_blank_rows: bool | None = None
    keep_repeated_header: bool | None = None

    def __post_init__(self) -> None:
        character = self.delimiter_character
        if character is not None and (len(character) != 1 or character in '"\r\n'):
            raise SpecError(
                f"--delimiter: {self.delimiter!r} cannot divide cells; "
                "give one character, or tab, space or none"
            )
        if self.skip_lines < 0:
            raise SpecError(f"--skip-lines: {self.skip_lines} is no count of lines; give 0 or more")
        if self.decimal not in (None, ".", ","):
            raise SpecError(f"--decimal: {self.decimal!r} is no decimal mark; give '.' or ','")

    @property
    def delimiter_character(self) -> str | None:
        if self.delimiter is None:
            return None
        return _BY_WORD.get(self.delimiter, self.delimiter[:1] + self.delimiter[1:].rstrip(" "))

    @property
    def spaces_follow_delimiter(self) -> bool:
        """As `--delimiter ', '` says, and `--delimiter space`."""
        return self.delimiter == "space" or (self.delimiter or "").endswith(" ")


def delimiter_flag(character: str) -> str:
    words = [word for word, meaning in _BY_WORD.items() if meaning == character]
    return f"--delimiter {words[0] if words else repr(character)}"
