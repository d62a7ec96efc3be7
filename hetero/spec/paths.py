"""The paths that users give."""

import os
import re
from pathlib import Path

from hetero.errors import SpecError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")


def local_path(path: str | os.PathLike[str], field: str) -> Path:
    """Refuses a URL, of which `Path` would make a local folder named after its scheme."""
    local = Path(path)
    if local.parts and _SCHEME.fullmatch(scheme := local.parts[0]):
        raise SpecError(
            f"{field} is a URL ({scheme}//…), and must be a path; use a local or mounted disk",
            field,
        )
    return local
