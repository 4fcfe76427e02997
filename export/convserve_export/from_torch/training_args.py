"""The options that timm's and torchvision's training scripts save in a checkpoint, under `args`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveInt, ValidationError

from convserve.errors import ModelError
from convserve_export.spec import ExportSpec, crop_fraction

# For each argument, the field of ExportSpec that replaces it. The option has the same name.
_REPLACED_BY = {
    **dict.fromkeys(("input_size", "img_size", "val_crop_size"), "size"),
    **dict.fromkeys(("crop_pct", "val_resize_size"), "crop_fraction"),
    **{"mean": "mean", "std": "std"},
}


class TrainingArgs(BaseModel):
    """None is an option that was left to the architecture. The rest of a script's options are passed over."""

    model: Any = None
    interpolation: Any = None  # checked with the resize rule, so that --filter can replace one that convserve lacks
    # timm's
    input_size: tuple[Literal[1, 3], PositiveInt, PositiveInt] | PositiveInt | None = None  # channels, height, width
    img_size: PositiveInt | None = None
    in_chans: Literal[1, 3] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    crop_pct: float | None = None
    task: Any = None
    gp: str | None = None
    bn_eps: float | None = None
    model_kwargs: dict[str, Any] | None = None
    # torchvision's
    val_crop_size: PositiveInt | None = None
    val_resize_size: PositiveInt | None = None

    @classmethod
    def of(cls, args: dict[Any, Any], given: ExportSpec, path: Path) -> Self:
        """Other scripts use these names in other senses. An unreadable value needs the option that replaces it."""
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            unreadable = dict.fromkeys(str(fault["loc"][0]) for fault in error.errors())
        for name in unreadable:
            field = _REPLACED_BY.get(name)
            if not (field and getattr(given, field)):
                remedy = f"add --{field.replace('_', '-')}" if field else "save the checkpoint without its args"
                raise ModelError(f"cannot use {name}={args[name]!r} among the args in {path}; {remedy}")
        return cls.model_validate(args | unreadable)

    @property
    def are_timms(self) -> bool:
        return {"mean", "std", "crop_pct"} <= self.model_fields_set

    def stated(self) -> ExportSpec:
        side, size, channels = self.img_size or self.val_crop_size, None, self.in_chans
        if isinstance(self.input_size, tuple):
            size, channels = (self.input_size[2], self.input_size[1]), channels or self.input_size[0]
        elif side := self.input_size or side:
            size = side, side
        fraction = crop_fraction(side, self.val_resize_size) if side and self.val_resize_size else self.crop_pct
        return ExportSpec(
            size=size,
            channels=channels,
            crop_fraction=fraction,
            filter=self.interpolation or None,
            mean=self.mean,
            std=self.std,
            multi_label=self.task == "multilabel",
        )

    def timm_options(self) -> dict[str, Any]:
        """For `timm.create_model`: settings such as the pooling change the answers, yet leave no trace in weights."""
        options = {"global_pool": self.gp, "bn_eps": self.bn_eps, **(self.model_kwargs or {})}
        return options | {"checkpoint_path": None}  # a checkpoint may not name other files to read
