from tests.jobs.conftest import saved  # noqa: F401
