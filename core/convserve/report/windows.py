"""The geometry of convolutions and pooling, along one axis at a time."""

from dataclasses import dataclass

from convserve.report.graph import Step

CONVOLUTIONS = {"Conv", "ConvTranspose"}
POOLS = {"MaxPool", "AveragePool", "LpPool"}


@dataclass
class Window:
    """A kernel that slides along an axis of `size` positions, padded `before` and `after`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil: bool = False
    transposed: bool = False
    output_padding: int = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def output(self) -> int:
        if self.transposed:
            return (self.size - 1) * self.stride + self.span - self.before - self.after + self.output_padding
        steps, left_over = divmod(self._room, self.stride)
        return steps + 1 + (self.ceil and left_over > 0) - self._drops_last

    @property
    def unused(self) -> int:
        """How many positions at the end of the input no window reaches."""
        reached = (self.output - 1) * self.stride + self.span - self.before
        return 0 if self.transposed else max(0, self.size - reached)

    @property
    def formula(self) -> str:
        """(W - K + 2P) / S + 1, or its inverse for a transposed convolution, with the numbers filled in."""
        kernel = f"{self.kernel}" if self.dilation == 1 else f"({self.dilation}*({self.kernel} - 1) + 1)"
        sign = "-" if self.transposed else "+"
        padding = f"2*{self.before}" if self.before == self.after else f"{self.before} {sign} {self.after}"
        if self.transposed:
            extra = f" + {self.output_padding}" if self.output_padding else ""
            return f"({self.size} - 1) * {self.stride} + {kernel} - {padding}{extra} = {self.output}"
        steps = f"({self.size} - {kernel} + {padding}) / {self.stride}"
        if self._room % self.stride:
            steps = f"{'ceil' if self.ceil else 'floor'}({steps})"
        return f"{steps} + 1{' - 1' if self._drops_last else ''} = {self.output}"

    @property
    def _room(self) -> int:
        return self.size + self.before + self.after - self.span

    @property
    def _drops_last(self) -> bool:
        """Under ceil_mode, onnxruntime and PyTorch drop a last window that would begin beyond the input."""
        return self.ceil and -(-self._room // self.stride) * self.stride >= self.size + self.before


def windows(step: Step) -> list[Window]:
    """One for each spatial axis of a convolution or pooling whose input shapes are known; none for other operators."""
    if step.op not in CONVOLUTIONS | POOLS:
        return []
    lengths = step.inputs[0].dims[2:]
    rank = len(lengths)
    kernel = step.inputs[1].dims[2:] if step.op in CONVOLUTIONS else step.setting("kernel_shape")
    strides, dilations = step.setting("strides") or [1] * rank, step.setting("dilations") or [1] * rank
    pads = step.setting("pads") or [0] * 2 * rank
    extras = step.setting("output_padding") or [0] * rank
    auto_pad, wanted = step.setting("auto_pad", ""), step.setting("output_shape")
    ceil, transposed = bool(step.setting("ceil_mode")), step.op == "ConvTranspose"
    found = []
    for axis, size in enumerate(lengths):
        stride = strides[axis]
        window = Window(size, kernel[axis], stride, dilations[axis], 0, 0, ceil, transposed, extras[axis])
        if wanted or auto_pad.startswith("SAME"):
            if transposed:
                total = window.output - (wanted[axis - rank] if wanted else size * stride)
                window.output_padding += max(0, -total) if wanted else 0
            else:
                # Against the standard, onnxruntime pads a dilated pool as if it were not dilated.
                total = (size - 1) // stride * stride + (window.kernel if step.op in POOLS else window.span) - size
            if step.op not in POOLS or window.dilation == 1:
                total = max(0, total)
            window.before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            window.after = total - window.before
        elif auto_pad != "VALID":
            window.before, window.after = pads[axis], pads[axis + rank]
        found.append(window)
    return found
