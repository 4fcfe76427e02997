"""Features from several depths of a timm network. Its last ones suit ImageNet's classes; earlier ones keep textures."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


class Depths(nn.Module):
    """[N, C, H, W] to [N, features]: some stages pooled, and last the network's own features."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net, takes = net, inspect.signature(net.forward_intermediates).parameters
        stages = len(net.feature_info)
        self.options: dict[str, object] = {"indices": list(range(max(0, stages - 3), stages))}
        self.has_tokens = "return_prefix_tokens" in takes
        if self.has_tokens:  # not the last block, whose patch tokens a server can then skip
            self.options = {"indices": sorted({stages // 2 - 1, 3 * stages // 4 - 1, stages - 2} - {-1})}
            self.options["output_fmt"] = "NLC"
        elif "extra_blocks" in takes and hasattr(net, "conv_head"):  # the narrow ends of inverted residual stages
            self.options = {"indices": list(range(len(net.blocks)))[-4:], "extra_blocks": True}

    @staticmethod
    def can_read(net: nn.Module) -> bool:
        return hasattr(net, "forward_intermediates") and hasattr(net, "feature_info")

    def forward(self, image: Tensor) -> Tensor:
        last, stages = self.net.forward_intermediates(image, **self.options)
        if self.has_tokens:
            pooled = [tokens.mean(dim=1) for tokens in stages]
        else:  # a small defect barely moves a mean
            pooled = [each for maps in stages for each in (maps.mean(dim=(2, 3)), maps.amax(dim=(2, 3)))]
        return torch.cat([*pooled, self.net.forward_head(last, pre_logits=True)], dim=1)
