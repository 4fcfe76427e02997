"""What a run does with each image, so that a run that starts from it can do the same."""

from convserve_training.data.cache import CachedImages

HELD_BACK = ("val", "test")

Roles = dict[str, str]  # "train", "val" or "test", by each digest of an image


def roles_of(parts: dict[str, CachedImages]) -> Roles:
    """An image that is in several parts has the role of the last."""
    return {digest.hex(): role for role, images in parts.items() for digest in sorted(images.fingerprints())}


def look_up(images: CachedImages, roles: Roles) -> list[str | None]:
    pairs = zip(images.digests, images.file_digests, strict=True)
    return [roles.get(pixels) or roles.get(file or "") for pixels, file in pairs]


def as_before(
    images: CachedImages, earlier: Roles, elsewhere: Roles, said: list[str]
) -> tuple[CachedImages, CachedImages, CachedImages]:
    """Train, val and test. A new image goes with a held-out near-duplicate. Those held `elsewhere` are left out."""
    pairs = list(zip(images.samples, look_up(images, earlier), strict=True))
    held = {sample.group: role for sample, role in pairs if role in HELD_BACK}
    roles = [role or held.get(sample.group, "train") for sample, role in pairs]
    if count := len(roles) - roles.count("train"):
        said.append(f"{count:,} images stay out of training, as the earlier run held out them or a near-duplicate.")
    roles = [role if role == "train" or images.digests[at] not in elsewhere else "" for at, role in enumerate(roles)]
    train, val, test = (
        images.subset([at for at, role in enumerate(roles) if role == wanted]) for wanted in ("train", *HELD_BACK)
    )
    return train, val, test
