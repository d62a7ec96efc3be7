"""The standard routes: OpenAI's API, and Cohere's and Jina's for reranking.

Each route has a file with its body, its `Operation` and its answer, and is listed in `routes` here.
It reads its body with `bodies.py`, finds its pipeline with `models.find_model`, and computes within
that pipeline's `admitted`. `Extras` carry a request's own settings to the modules. For a path that
`hetero.api.dialects` knows, whatever it raises reaches the client in OpenAI's form.
"""

from hetero.api.standard import chat, embeddings, models, rerank, transcription

routes = [
    route for file in (embeddings, chat, rerank, transcription, models) for route in file.routes
]
