"""The steps of shapes.yaml that are not built in."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Augment(nn.Module):
    """Scales pictures to `size`. In training it also turns, zooms and mirrors each at random."""

    def __init__(self, size: int, degrees: float = 30, zoom: float = 0.15) -> None:
        super().__init__()
        self.size, self.degrees, self.zoom = size, degrees, zoom

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = functional.interpolate(pixels, self.size, mode="bilinear", antialias=True)
        if not self.training:
            return pixels
        turn, zoom, mirror = torch.rand(3, len(pixels), device=pixels.device) * 2 - 1
        angle, scale = turn * math.radians(self.degrees), 1 + zoom * self.zoom
        cos, sin, side = angle.cos() * scale, angle.sin() * scale, mirror.sign()
        maps = torch.stack([cos * side, -sin, 0 * cos, sin * side, cos, 0 * cos], dim=1)
        grid = functional.affine_grid(maps.view(-1, 2, 3), list(pixels.shape), align_corners=False)
        return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def likeliest(logits: Tensor, classes: list[str]) -> dict[str, np.ndarray]:
    chances = logits.softmax(dim=1).numpy(force=True)
    return {"label": np.array(classes)[chances.argmax(axis=1)], "chance": chances.max(axis=1)}
