"""Real texts of varied length that need no download: the paragraphs of Python's own help."""

import random
from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    """Always in the same shuffled order."""
    texts = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    random.Random(0).shuffle(texts)
    return texts
