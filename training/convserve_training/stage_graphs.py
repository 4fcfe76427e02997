"""A trained network as ONNX: first as it was exported, then the variants of that."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from convserve.features.embedding import add_embedding
from convserve.features.graph import keep_outputs
from convserve.imaging.decode import Pixels
from convserve.model.file import read_card, save_model
from convserve.runtime.devices import Engine
from convserve.runtime.engines import has_openvino
from convserve.runtime.outputs import Floats, Probabilities
from convserve.terminal import note
from convserve_export.from_torch.exporter import export
from convserve_export.graph_edits import editable, serialised
from convserve_export.optimize.heads import head_inputs, with_head
from convserve_export.optimize.inference import Engines, predict, time_models
from convserve_export.optimize.variants import Network, Variant, variants_of
from convserve_training.cascading import Bools
from convserve_training.data.cache import CachedImages
from convserve_training.memo import TRAINED, Memo
from convserve_training.stages import Stage

CALIBRATION_IMAGES = 64


def engines_present() -> Engines:
    return ("onnxruntime", "openvino") if has_openvino() else ("onnxruntime",)


@dataclass(eq=False)
class StageGraphs:
    stage: Stage
    path: Path  # of the float model file
    variants: list[Variant]
    memo: Memo
    ms: list[dict[Engine, float]] = field(default_factory=list)  # for an image, of each variant

    @classmethod
    def of(cls, stage: Stage, path: Path, memo: Memo) -> Self:
        """Where an earlier run had the same backbone, its graphs get the new head."""
        source = stage.checkpoint.source()
        if not (stored := memo.earlier_graphs.get(_graphs_name(stage))):
            export(source, path)
            keep_outputs(proto := onnx.load(path))
            return cls(stage, path, [Variant("fp32", editable(proto), exact=True)], memo)
        weight, bias = (each.detach().numpy() for each in source.network[-1].parameters())  # type: ignore[index]
        protos = [onnx.load_from_string(each["model"].numpy().tobytes()) for each in stored]
        variants = [
            Variant(each["name"], with_head(editable(proto), weight, bias), each["recipe"], each["exact"])
            for each, proto in zip(stored, protos, strict=True)
        ]
        earlier, parameters = read_card(protos[0]), sum(each.numel() for each in source.network.parameters())
        assert earlier
        provenance = earlier.provenance | source.card.provenance | {"parameters": parameters}
        add_embedding(proto := ir.to_proto(variants[0].model))
        save_model(proto, source.card.model_copy(update={"provenance": provenance}), path)
        return cls(stage, path, variants, memo)

    def optimise(self, images: CachedImages, exact_only: bool) -> None:
        """Add the last exact rewrite, and the most careful int8 variant, unless an earlier run's is at hand."""
        if not exact_only and not self.variants[-1].exact:
            return
        self.memo.forget(f"{self.stage.key}/int8")  # those were of another calibration
        model, multi_label = self.variants[0].model, images.multi_label
        pixels = images.spread(CALIBRATION_IMAGES)
        network = Network(model, pixels, predict(model, pixels), engines_present(), multi_label)
        note(f"Optimising {self.stage.name}")
        with contextlib.redirect_stderr(io.StringIO()):  # a line for each rewrite; the card lists those that are kept
            found = variants_of(network, None, exact_only)
        self.variants[1:] = [
            *[each for each in found[1:] if each.exact][-1:],
            *[each for each in found if not each.exact][-1:],
        ]

    def time(self, images: CachedImages) -> None:
        seconds = time_models([each.model for each in self.variants], engines_present(), images.spread(4))
        self.ms = [dict(zip(engines_present(), (1e3 * row).tolist(), strict=True)) for row in seconds]

    def probabilities(self, variant: Variant, engine: Engine, images: CachedImages, needed: Bools) -> Probabilities:
        """For the held-out `images`. Those that are not `needed` keep the answers of the float network."""
        probabilities, rows = self.stage.probabilities(), np.flatnonzero(needed)
        if len(rows) and not variant.exact:
            some = images.subset(rows.tolist())
            features = self.outputs(variant, engine, some, lambda pixels: head_inputs(variant.model, pixels, engine))
            probabilities[rows] = self.stage.probabilities(features, torch.from_numpy(rows))
        return probabilities

    def outputs(self, variant: Variant, what: str, images: CachedImages, run: Callable[[Pixels], Floats]) -> Tensor:
        """What `run` gives for each image. It must depend on the variant's backbone alone, and `what` names it."""

        def compute(missing: CachedImages) -> Tensor:
            return torch.cat([torch.from_numpy(run(missing.images(rows).numpy())) for rows in missing.chunks()])

        backbone = self.stage.key or TRAINED
        return self.memo.of(f"{backbone}/{'fp32' if variant.exact else variant.name}/{what}", images, compute)

    def remember(self, chosen: Variant | None) -> None:
        """Keep the exported graph, the one that is served and the int8 one, for a run that starts from this one."""
        if self.stage.key:
            kept = [each for each in self.variants if each is self.variants[0] or each is chosen or not each.exact]
            self.memo.graphs[_graphs_name(self.stage)] = [_stored(each) for each in kept]


def _graphs_name(stage: Stage) -> str:
    """A graph takes another head, but keeps the function that ends it."""
    return f"{stage.key}/{'sigmoid' if stage.checkpoint.card.multi_label else 'softmax'}"


def _stored(variant: Variant) -> dict[str, Any]:
    content = torch.frombuffer(bytearray(serialised(variant.model)), dtype=torch.uint8)
    return {"name": variant.name, "model": content, "recipe": variant.recipe, "exact": variant.exact}
