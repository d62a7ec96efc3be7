"""A user's own steps."""

import torch


def letters(texts):
    return torch.tensor([[float(text.count(letter)) for letter in "ab"] for text in texts])


def shout(texts):
    return [text.upper() for text in texts]


def brief(conversations):
    return [[{"role": "system", "content": "a b"}, *messages] for messages in conversations]


def parrot(conversations):
    return [messages[-1]["content"] for messages in conversations]
