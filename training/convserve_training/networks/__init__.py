"""The networks that `train` offers. Each family's module holds all that is special about building and training it."""

from convserve.errors import ModelError
from convserve_export.from_torch.timm import timm_name
from convserve_training.networks import hog, layer_lists, timm_models, whitened
from convserve_training.networks.family import Family


def family_of(arch: str, pretrained: bool = False, depths: bool = False) -> Family:
    """`pretrained` and `depths` count only for a timm name."""
    if arch in whitened.WIDTHS:
        return whitened.Whitened(arch)
    if arch == "hog":
        return hog.Hog(arch)
    if arch in layer_lists.NAMED or layer_lists.is_list(arch):
        return layer_lists.LayerList(arch)
    try:
        timm_name(arch)
    except ModelError:
        ours = ", ".join([*whitened.WIDTHS, *layer_lists.NAMED, "hog"])
        raise ModelError(
            f"--arch is {arch!r}; give one of {ours}, a timm name such as resnet18, "
            "or a list of layers such as 'conv 5x5x16, pool, dense'"
        ) from None
    return (timm_models.Pretrained if pretrained else timm_models.Timm)(arch, depths)
