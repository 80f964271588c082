"""The cloud network in torch. The product runs its ONNX export; `msi_fill.clouds.network` describes the inputs."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = (24, 32, 48, 64)
TYPICAL = (0.08, 0.09, 0.09, 0.25, 0.2, 0.13)  # the ground's reflectance where no other date shows it


def mean(values: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(values, side, 1, side // 2, count_include_pad=False)


def enlarged(values: Tensor, factor: int) -> Tensor:
    return F.interpolate(values, scale_factor=factor, mode="bilinear")


def by_band(values: Tensor) -> Tensor:
    """Spread a layer for the visible bands, one for the near infrared and perhaps one for the SWIR over all six."""
    layers = values.split(1, 1)
    return torch.cat([layers[index] for index in (0, 0, 0, 1, -1, -1)], 1)


class Residual(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)

    def forward(self, values: Tensor) -> Tensor:
        return values + super().forward(F.relu(values))


class Network(nn.Module):
    """A U-Net that estimates how to correct the scene, how the reference has changed, and how to weigh the two."""

    def __init__(self) -> None:
        super().__init__()
        first, second, *_, last = WIDTHS
        steps = list(pairwise(WIDTHS))
        self.stem = nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, first, 1))
        self.likeness = nn.Conv2d(8, second, 1)
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 2, 2), *(Residual(b) for _ in range(depth)))
            for (a, b), depth in zip(steps, (1, 2, 2), strict=True)
        )
        self.context = nn.Sequential(nn.Conv2d(2 * last, last, 1), nn.ReLU(), nn.Conv2d(last, last, 1))
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in steps)
        self.up = nn.ModuleList(Residual(a) for a, _ in steps)
        self.head = nn.Sequential(nn.Conv2d(first, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1))
        nn.init.zeros_(self.head[-1].weight)
        nn.init.zeros_(self.head[-1].bias)
        self.register_buffer("typical", torch.tensor(TYPICAL)[:, None, None])

    def forward(self, scene: Tensor, reference: Tensor, evidence: Tensor) -> tuple[Tensor, ...]:
        """The logits of "spoilt" and "shadow", the ground, the gains on detail, the transparency, and log error90."""
        referenced = evidence[:, 4:5]
        reference = self.typical + referenced * (reference - self.typical)
        with torch.no_grad():
            own, other = (torch.log(image.clamp(min=0) + 0.02) + 1.9 for image in (scene, reference))
            change = torch.tanh(5 * (scene - reference)) * referenced
            inputs = torch.cat([own, other * referenced, 2 * (own - other) * referenced, 3 * change, evidence], 1)
            likeness = self._likeness(scene[:, 2:4], reference[:, 2:4]) * F.avg_pool2d(referenced, 2)
        levels = [self.stem(inputs)]
        for down in self.down:
            levels.append(down(F.relu(levels[-1])))
            if len(levels) == 2:
                levels[1] = levels[1] + self.likeness(likeness)
        state = levels.pop()
        state = state + self.context(torch.cat([mean(F.relu(state), 7), F.max_pool2d(state, 5, 1, 2)], 1))
        for narrow, up in zip(self.narrow[::-1], self.up[::-1], strict=True):
            state = up(levels.pop() + enlarged(narrow(F.relu(state)), 2))
        out = self.head(state).contiguous()
        logits, error, gains, haze, light, season, shows, level = out.split([2, 1, 5, 6, 6, 6, 3, 3], 1)

        logits = 3 * logits
        spoilt = torch.sigmoid(logits[:, :1])
        expected = reference * torch.exp(0.3 * season.clamp(-8, 8))
        corrected = (scene - 0.05 * haze) * torch.exp(0.5 * light.clamp(-5, 5))
        departure = corrected - expected
        # What shows through a cloud is right in its detail sooner than in its level, so the two are weighed apart.
        shows, level = (by_band(torch.sigmoid(2 * weight)) for weight in (shows, level))
        detail = shows * departure
        broad = enlarged(mean(F.avg_pool2d(detail, 4), 3) / (mean(F.avg_pool2d(shows, 4), 3) + 0.01), 4)
        ground = expected + detail + (level - shows) * broad
        ground = scene + spoilt * (ground - scene)
        own_gain = 1 + spoilt * (F.softplus(2 * gains[:, :3]) - 1)
        other_gain = spoilt * F.softplus(2 * gains[:, 3:])
        transparency = 1 + spoilt * (shows[:, 2:4].mean(1, keepdim=True) - 1)
        outputs = logits, ground, own_gain, other_gain, transparency, error - 3.5
        return (*outputs, corrected) if self.training else outputs

    @staticmethod
    def _likeness(scene: Tensor, reference: Tensor) -> Tensor:
        """At half resolution: how much of the reference's texture the scene has, and how much texture each has."""
        both = torch.cat([scene, reference], 1)
        own, other = (both - mean(both, 3)).chunk(2, 1)
        moments = mean(F.avg_pool2d(torch.cat([own * other, own * own, other * other], 1), 2), 3)
        shared, own, other = moments.chunk(3, 1)
        own, other = own + 2e-6, other + 2e-6
        sizes = [0.4 * torch.log(variance) + 4 for variance in (own, other)]
        return torch.cat([2 * shared / torch.sqrt(own * other), (shared / other).clamp(-1, 2), *sizes], 1)
