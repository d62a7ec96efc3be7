"""The `hf.*` types: pretrained parts from the Hugging Face hub or from a folder.

Specs may come from strangers. So the arguments are a closed list in which only `name` and
`revision` reach a file, weights are read from safetensors alone, and a model's code is never run.
transformers is imported in the constructors, which run on workers: a caller only reads signatures.
"""

from hetero.modules.hf.chat import Chat
from hetero.modules.hf.generation import Generate
from hetero.modules.hf.model import Model
from hetero.modules.hf.postprocessing import Decode, Labels, Pool
from hetero.modules.hf.preprocessing import Processor, Tokenizer
from hetero.modules.hf.sentence_layers import Layer

__all__ = [
    "Chat",
    "Decode",
    "Generate",
    "Labels",
    "Layer",
    "Model",
    "Pool",
    "Processor",
    "Tokenizer",
]
