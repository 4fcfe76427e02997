"""Which images are shots of one thing: bursts, video frames, several views or exposures of one product."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from convserve_training.data.cache import CachedImages

# Two images are near-duplicates if they are under half as far apart as each is from its 20th nearest neighbour.
# That follows the data, where a fixed distance joins all inspection images, or no photos.
# Thumbnails must be closer still: at a half, they join a quarter of Fashion-MNIST, whose garments merely look alike.
NEIGHBOUR, RATIO_FOR_FEATURES, RATIO_FOR_THUMBNAILS = 20, 0.5, 0.25
# In a burst of over 20 shots that neighbour is a twin too, so it counts as being at least this far away.
LEAST_FOR_FEATURES, LEAST_FOR_THUMBNAILS = 0.2, 0.002
THUMBNAIL_PX = 12
MOST_COMPARED = 2500  # images that are all compared with each other


def groups_of(images: CachedImages, features: Tensor | None = None) -> list[int]:
    """A number for each image, shared by its copies, its near-duplicates and the rest of its `group`.

    They are found from a pretrained network's [N, D] `features`, or else from thumbnails.
    """
    parents = list(range(len(images)))

    def root(position: int) -> int:
        while parents[position] != position:
            parents[position] = position = parents[parents[position]]
        return position

    first: dict[tuple[str, str], int] = {}
    for position, (digest, sample) in enumerate(zip(images.digests, images.samples, strict=True)):
        for key in (("pixels", digest), *([("group", sample.group)] if sample.group is not None else [])):
            parents[root(position)] = root(first.setdefault(key, position))

    names = [sample.name for sample in images.samples]
    counts, sizes = Counter(names), Counter(map(root, range(len(images))))
    ranks = torch.tensor([min(NEIGHBOUR, counts[name] // 2) for name in names])
    points = _thumbnails(images) if features is None else features / (features.std(dim=0) + 0.1 * _spread(features))
    points = normalize(points - points.mean(dim=0)).nan_to_num()
    limits = (
        (LEAST_FOR_THUMBNAILS, RATIO_FOR_THUMBNAILS) if features is None else (LEAST_FOR_FEATURES, RATIO_FOR_FEATURES)
    )
    for _, one, other in sorted(pair for part in _parts(points) for pair in _close_pairs(points, part, ranks, *limits)):
        ours, theirs = root(one), root(other)
        # A chain of likenesses must not swallow a class, which could then not be both learnt and scored.
        if ours != theirs and names[one] == names[other] and 2 * (sizes[ours] + sizes[theirs]) <= counts[names[one]]:
            parents[theirs] = ours
            sizes[ours] += sizes[theirs]
    return [root(position) for position in range(len(images))]


def _spread(features: Tensor) -> Tensor:
    return features.std(dim=0).median()


def _thumbnails(images: CachedImages) -> Tensor:
    """[N, values], without each image's brightness and contrast."""
    planes = (images.images(chunk).permute(0, 3, 1, 2).float() for chunk in images.chunks())
    small = torch.cat([adaptive_avg_pool2d(each, THUMBNAIL_PX).flatten(1) for each in planes])
    return normalize(small - small.mean(dim=1, keepdim=True))


def _parts(points: Tensor, rows: Tensor | None = None) -> Iterator[Tensor]:
    """Halve the rows across their widest direction until they are few. Neighbours mostly stay together."""
    rows = torch.arange(len(points)) if rows is None else rows
    if len(rows) <= MOST_COMPARED:
        yield rows
        return
    centred = points[rows] - points[rows].mean(dim=0)
    direction = centred[0]
    for _ in range(3):  # power iteration
        direction = normalize(centred @ direction @ centred, dim=0)
    for half in rows[(centred @ direction).argsort(stable=True)].tensor_split(2):
        yield from _parts(points, half)


def _close_pairs(
    points: Tensor, rows: Tensor, ranks: Tensor, least: float, ratio: float
) -> Iterator[tuple[float, int, int]]:
    """The ratio and the two positions of each pair of near-duplicates among `rows`."""
    distances, nearest = (1 - points[rows] @ points[rows].T).topk(min(NEIGHBOUR + 1, len(rows)), largest=False)
    usual = distances.gather(1, ranks[rows, None]).clamp(min=least)  # the nearest of all is the image itself
    ratios = distances / (usual * usual[nearest, 0]).sqrt()
    ones, places = (ratios < ratio).nonzero(as_tuple=True)
    return zip(ratios[ones, places].tolist(), rows[ones].tolist(), rows[nearest[ones, places]].tolist(), strict=True)
