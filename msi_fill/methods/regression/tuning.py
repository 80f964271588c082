"""What differs between predicting from other dates alone, and from some of the pixel's own bands too."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    own_guides: int  # how many of the first guides are bands of the scene itself
    tones: int  # principal components of the logarithms
    neighboured: int  # principal components whose eight neighbours are features
    noise: float  # added to a network's inputs in training
    discount: float  # the share of a square's mean error that a network is forgiven


FROM_OTHER_DATES = Tuning(own_guides=0, tones=12, neighboured=4, noise=0.05, discount=0.8)
# Own bands show the day's haze and harvests, so finer and wider patterns in them can be believed.
FROM_OWN_BANDS = Tuning(own_guides=1, tones=16, neighboured=8, noise=0.015, discount=0.6)
