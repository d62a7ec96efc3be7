"""Plain functions and NumPy code of a user's own, for specs to name."""

from dataclasses import dataclass

import numpy as np
from torch import nn


def blend(a, b, share=0.5):
    return a.sin() * share + b * (1 - share)


def lower(texts, /):
    return [each.lower() for each in texts]


def optional(x=None):
    return x


@dataclass
class Times:
    factor: float

    def __call__(self, x):
        return x * self.factor


tripled = Times(3)
a_module = nn.ReLU()


def measure(texts):
    sizes = np.array([[len(each), each.count("o")] for each in texts], np.float64)
    return {"sizes": sizes, "more": (np.char.upper(texts), np.array(texts, object))}


def array_of(x, dtype):
    array = x.numpy().astype(dtype)[:, ::-1]
    array.flags.writeable = False
    return array


def uneven(x):
    return [np.arange(int(each)) for each in x]


def halved(texts):
    return [each + "\ud83d" for each in texts]


class Doubles(nn.Module):
    room = np.zeros((2, 2), np.float32)  # of all its instances

    def forward(self, x):
        return np.multiply(x.numpy(), 2, out=self.room)
