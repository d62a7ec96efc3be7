from tests.split.conftest import pretrained

__all__ = ["pretrained"]
