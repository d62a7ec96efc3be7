"""A check for commands that run as a Ray job, whose working directory is temporary."""

from pathlib import Path

from hetero.errors import SpecError

_RAYS_COPIES = "/runtime_resources/working_dir_files/"


def check_outlives_job(flag: str, path: Path | None) -> None:
    """Refuse to write where the result would be lost, before any work is done."""
    if path is not None and _RAYS_COPIES in str(path.resolve()):
        raise SpecError(
            f"{path} lies in Ray's copy of the job's working directory, which is thrown away; "
            f"give {flag} an absolute path on a disk that outlives the job"
        )
