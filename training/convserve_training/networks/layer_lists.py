"""A network written as text, such as "conv 5x5x16, pool, conv, pool, dense"."""

import contextlib
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from convserve.errors import ModelError
from convserve.model.card import ResizeRule
from convserve_export.size import Size, swap_advice
from convserve_training.data.preview import SMALL_IMAGE_PX
from convserve_training.networks.family import Defaults, Family

_ALEXNET = (
    "pool 3 stride 2, conv 5x5x256 pad 2 groups 2, pool 3 stride 2, conv 3x3x384 pad 1, conv 3x3x384 pad 1 groups 2, "
    "conv 3x3x256 pad 1 groups 2, pool 3 stride 2, dropout, dense 4096, dropout, dense 4096, dense"
)
NAMED = {
    "linear": "dense",
    "mlp": "dense 512, dense",
    "lenet": "conv 5x5x6, pool, conv 5x5x16, pool, dense 120, dense 84, dense",
    "alexnet": f"conv 11x11x96 stride 4, {_ALEXNET}",
}
_DEFAULTS = {
    "linear": Defaults(10, 256, 1e-3, 0),  # without convolution, a shifted image is a different one
    "mlp": Defaults(10, 256, 1e-3, 0),
    "alexnet": Defaults(10, 256, 5e-4, 1 / 16),
}
SMALL_ALEXNET = f"conv 5x5x96 stride 2 pad 2, {_ALEXNET}"  # the usual first layer needs 67 pixels or more
MOST_PARAMETERS = 500_000_000  # an ONNX file holds 2 GB

_KINDS = {
    "conv": "conv(?:olution|2d)?",
    "maxpool": "(?:max[ _-]?)?pool(?:ing|2d)?",
    "avgpool": "(?:avg|average)[ _-]?pool(?:ing|2d)?",
    "batchnorm": "batch[ _-]?norm(?:ali[sz]ation|2d)?|bn",
    "relu": "relu",
    "dropout": "dropout",
    "flatten": "flatten",
    "dense": "dense|fc|linear",
}
_OPTIONS = {
    "conv": ("stride", "pad", "dilation", "groups"),
    "maxpool": ("stride", "pad"),
    "avgpool": ("stride", "pad"),
}
_EXAMPLES = "conv 5x5x16 stride 2 pad 1 dilation 2 groups 4, pool 3, avgpool, batchnorm, relu, dropout 0.3, dense 120"
_SEPARATORS = re.compile(r"[,;\n]|->")
_OPTION = re.compile(r"([a-z]{2,})\s*[=:]?\s*(\d+|same)\b")


def is_list(arch: str) -> bool:
    """timm's names have no spaces or commas."""
    return not arch.startswith("local-dir:") and bool(re.search(r"[\s,;]|^(dense|conv)$", arch.strip().lower()))


class LayerList(Family):
    smallest_px, usual_px = 1, (1, SMALL_IMAGE_PX)

    def __init__(self, arch: str) -> None:
        super().__init__(arch)
        self.defaults, self.prints_layers = _DEFAULTS.get(arch, Defaults(10, 128, 3e-3, 1 / 16)), is_list(arch)

    def input_size(self, typical: Size) -> Size:
        if self.arch == "alexnet" and max(typical) > SMALL_IMAGE_PX:
            return 227, 227
        return (32, 32) if self.arch in ("lenet", "alexnet") else super().input_size(typical)

    def build(self, rule: ResizeRule, classes: int) -> nn.Sequential:
        try:
            return _build(self.arch, rule, classes)
        except ModelError as error:
            advice = ""
            with contextlib.suppress(ModelError):
                _build(self.arch, rule.model_copy(update={"width": rule.height, "height": rule.width}), classes)
                advice = f". It would fit the other way round: {swap_advice((rule.width, rule.height))}"
            raise ModelError(f"{error}{advice}") from None


@dataclass
class _Layer:
    number: int
    text: str
    kind: str
    sizes: str  # such as "5x5x16"
    options: dict[str, str]

    def error(self, problem: str) -> ModelError:
        return ModelError(f"layer {self.number}, {self.text!r}, {problem}")

    def numbers(self, *counts: int) -> list[int]:
        """`sizes`, which must be so many whole numbers above 0."""
        parts = re.split(r"\s*[x*\u00d7]\s*", self.sizes) if self.sizes else []
        if len(parts) not in counts or not all(re.fullmatch(r"[1-9]\d*", part) for part in parts):
            raise self.error(f"is not understood; layers look like: {_EXAMPLES}")
        return [int(part) for part in parts]

    def option(self, name: str, default: int) -> int:
        text = self.options.get(name, str(default))
        if not text.isdigit() or (int(text) == 0 and name != "pad"):
            raise self.error(f"cannot have {name} {text}")
        return int(text)


def _build(arch: str, rule: ResizeRule, classes: int) -> nn.Sequential:
    """Where the list has no `relu`, one follows each conv and hidden dense. The last dense may be left out."""
    small = arch == "alexnet" and min(rule.height, rule.width) < 67
    pieces = _SEPARATORS.split(SMALL_ALEXNET if small else NAMED.get(arch, arch))
    layers = [_parse(number, text) for number, text in enumerate(filter(None, map(str.strip, pieces)), start=1)]
    if layers and layers[-1].kind == "dense" and layers[-1].numbers(0, 1) in ([], [classes]):
        layers.pop()
    automatic_relu = all(layer.kind != "relu" for layer in layers)

    stack = _Stack([rule.channels, rule.height, rule.width])
    for layer, following in zip(layers, [*layers[1:], None], strict=False):
        stack.add(layer)
        normed_next = following is not None and following.kind == "batchnorm"
        if automatic_relu and layer.kind in ("conv", "dense", "batchnorm") and not normed_next:
            stack.append("relu", nn.ReLU())
    head = stack.dense(_Layer(len(layers) + 1, "dense", "dense", "", {}), classes)
    if not layers:  # a linear classifier has no symmetry to break, and would only have to unlearn random weights
        nn.init.zeros_(head.weight)
    return nn.Sequential(OrderedDict(**stack.modules, head=head))


def _parse(number: int, text: str) -> _Layer:
    for kind, pattern in _KINDS.items():
        if match := re.fullmatch(f"(?:{pattern})(?![a-z])(.*)", " ".join(text.lower().split())):
            rest = re.sub(r"[()]", " ", match[1]).replace("padding", "pad")
            layer = _Layer(number, text, kind, _OPTION.sub("", rest).strip(), dict(_OPTION.findall(rest)))
            known = _OPTIONS.get(kind, ())
            if strange := [name for name in layer.options if name not in known]:
                raise layer.error(f"has no setting {strange[0]!r}; it takes {', '.join(known) or 'none'}")
            return layer
    raise ModelError(f"layer {number}, {text!r}, is of no known kind; layers look like: {_EXAMPLES}")


class _Stack:
    """The modules so far, and the shape that they put out: [C, H, W], or [features] once flat."""

    def __init__(self, shape: list[int]) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._shape = shape
        self._counts: Counter[str] = Counter()
        self._last_conv = [3, 3, 16]
        self._parameters = 0

    def append(self, kind: str, module: nn.Module) -> None:
        self._counts[kind] += 1
        self.modules[f"{kind}{self._counts[kind]}"] = module

    def add(self, layer: _Layer) -> None:
        self.append(layer.kind, self._module(layer))

    def dense(self, layer: _Layer, outputs: int) -> nn.Linear:
        if len(self._shape) > 1:
            self.append("flatten", nn.Flatten())
        inputs, self._shape = math.prod(self._shape), [outputs]
        self._count(layer, [inputs, outputs])
        return nn.Linear(inputs, outputs)

    def _module(self, layer: _Layer) -> nn.Module:
        match layer.kind:
            case "conv":
                return self._conv(layer)
            case "maxpool" | "avgpool":
                return self._pool(layer)
            case "dense":
                if not layer.sizes:
                    raise layer.error("is not the last, so it needs a width, as in dense 120")
                return self.dense(layer, *layer.numbers(1))
            case "dropout":
                if not re.fullmatch(r"(0?\.\d+)?", layer.sizes):
                    raise layer.error("needs a share below 1, as in dropout 0.3")
                return nn.Dropout(float(layer.sizes or 0.5))
        layer.numbers(0)
        if layer.kind == "flatten":
            self._shape = [math.prod(self._shape)]
            return nn.Flatten()
        if layer.kind == "batchnorm":
            return (nn.BatchNorm2d if len(self._shape) > 1 else nn.BatchNorm1d)(self._shape[0])
        return nn.ReLU()

    def _conv(self, layer: _Layer) -> nn.Module:
        given = layer.numbers(0, 1, 2, 3)  # nothing, filters, kernel, or both; the rest is as in the last conv
        kernel = given[:2] if len(given) > 1 else self._last_conv[:2]
        inputs, filters = self._shape[0], given[-1] if len(given) % 2 else self._last_conv[2]
        self._last_conv = [*kernel, filters]
        stride, dilation, groups = (layer.option(name, 1) for name in ("stride", "dilation", "groups"))
        padding = self._slide(layer, kernel, [stride, stride], dilation, filters)
        if inputs % groups or filters % groups:
            raise layer.error(
                f"does not fit: {groups} groups must divide its {inputs} inputs and its {filters} filters"
            )
        self._count(layer, [*kernel, inputs // groups, filters])
        return nn.Conv2d(inputs, filters, (kernel[0], kernel[1]), stride, padding, dilation, groups)

    def _pool(self, layer: _Layer) -> nn.Module:
        given = layer.numbers(0, 1, 2) or [2]
        kernel = (given[0], given[-1])
        stride = (layer.option("stride", kernel[0]), layer.option("stride", kernel[1]))
        padding = self._slide(layer, kernel, stride, 1, self._shape[0])
        if 2 * max(padding) > min(kernel) and layer.options.get("pad") != "same":
            raise layer.error(f"does not fit: pad {max(padding)} is more than half of its window of {min(kernel)}")
        return (nn.MaxPool2d if layer.kind == "maxpool" else nn.AvgPool2d)(kernel, stride, padding)

    def _slide(
        self, layer: _Layer, kernel: Sequence[int], strides: Sequence[int], dilation: int, channels: int
    ) -> tuple[int, int]:
        """Move the shape on past a sliding window, and return the window's padding."""
        if len(self._shape) == 1:
            raise layer.error(f"needs a grid, but the layers before it leave a flat list of {self._shape[0]} values")
        sides, pads = [], []
        for side, size, stride in zip(self._shape[1:], kernel, strides, strict=True):
            span = dilation * (size - 1) + 1
            if layer.options.get("pad") == "same" and span % 2 == 0:
                raise layer.error(f"cannot have pad same: ({span} - 1) / 2 is not a whole number")
            pads.append(span // 2 if layer.options.get("pad") == "same" else layer.option("pad", 0))
            sides.append((side - span + 2 * pads[-1]) // stride + 1)
            if sides[-1] < 1:
                window = size if dilation == 1 else f"({dilation}*({size} - 1) + 1)"
                raise layer.error(
                    f"does not fit its {'x'.join(map(str, self._shape))} input: floor(({side} - {window} + "
                    f"2*{pads[-1]}) / {stride}) + 1 = {sides[-1]}; pad it, pool less, or raise --size"
                )
        self._shape = [channels, *sides]
        return pads[0], pads[1]

    def _count(self, layer: _Layer, factors: list[int]) -> None:
        self._parameters += math.prod(factors)
        if self._parameters > MOST_PARAMETERS:
            product = f"{' * '.join(map(str, factors))} = {math.prod(factors):,}"
            raise layer.error(f"has {product} weights, and a model file holds {MOST_PARAMETERS:,} in all")
