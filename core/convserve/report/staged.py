"""What the model card adds: the source's parameter count, and the reports of an optimised model's sources."""

import onnx
from pydantic import BaseModel, Field, ValidationError

from convserve.errors import ModelError, UnavailableViewError
from convserve.model.card import METADATA_KEY, explain
from convserve.report.schema import LayerReport, Totals


class Source(BaseModel):
    name: str
    share: float = Field(ge=0, le=1)
    report: LayerReport


class Provenance(BaseModel):
    parameters: int | None = None


class Card(BaseModel):
    """The fields of the model card that the report reads. All are empty for a file without a card."""

    provenance: Provenance = Provenance()
    stages: list[Source] | None = None

    def need_source_graph(self, purpose: str) -> None:
        if self.stages:
            source = self.stages[-1].name  # an earlier stage of a cascade may be no file, as in "M.onnx at 160 px"
            raise UnavailableViewError(f"{purpose} needs the graph before it was rewritten; use the source, {source!r}")


def read_card(model: onnx.ModelProto) -> Card:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        return Card.model_validate_json(metadata.get(METADATA_KEY, "{}"))
    except ValidationError as error:
        raise ModelError(f"the model has a broken model card: {explain(error)}") from None


def staged_report(stages: list[Source]) -> LayerReport:
    """The report of an optimised model, from its sources' reports alone."""
    names = " and ".join(stage.name for stage in stages)
    origin = f"This model's graph was rewritten. The layers and byte counts are those of {names}, before that."
    if len(stages) == 1:
        return {**stages[0].report, "notes": [origin, *stages[0].report["notes"]]}
    each = [stage.report["totals"] for stage in stages]
    sources = [totals["source_parameters"] for totals in each]
    summed: Totals = {
        "parameters": sum(totals["parameters"] for totals in each),
        "source_parameters": None if None in sources else sum(filter(None, sources)),
        "macs": sum(totals["macs"] for totals in each),
        "flops": sum(totals["flops"] for totals in each),
        "elementwise": sum(totals["elementwise"] for totals in each),
        "weight_bytes": sum(totals["weight_bytes"] for totals in each),
        "activation_bytes": sum(totals["activation_bytes"] for totals in each),
        "peak_activation_bytes": max(totals["peak_activation_bytes"] for totals in each),  # they run in turn
    }
    expected_macs = round(sum(stage.share * stage.report["totals"]["macs"] for stage in stages))
    return {
        "input_shape": stages[0].report["input_shape"],
        "totals": summed,
        "layers": [{**layer, "stage": stage.name} for stage in stages for layer in stage.report["layers"]],
        "unknown": [name for stage in stages for name in stage.report["unknown"]],
        "notes": [origin, *(f"{stage.name}: {note}" for stage in stages for note in stage.report["notes"])],
        "stages": [
            {"name": stage.name, "share": stage.share, "input_shape": stage.report["input_shape"], "totals": totals}
            for stage, totals in zip(stages, each, strict=True)
        ],
        "expected_macs": expected_macs,
        "expected_flops": 2 * expected_macs,
    }
