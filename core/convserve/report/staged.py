"""The report of an optimised model, from the reports of its sources that its card carries."""

from pydantic import TypeAdapter, ValidationError

from convserve.errors import ModelError
from convserve.model.card import Stage, explain
from convserve.report.schema import LayerReport, Totals


class _CheckedStage(Stage):
    report: LayerReport  # type: ignore[assignment]


def staged_report(stored: list[Stage]) -> LayerReport:
    try:
        stages = TypeAdapter(list[_CheckedStage]).validate_python([dict(stage) for stage in stored])
    except ValidationError as error:
        raise ModelError(f"the model has a broken model card: stages.{explain(error)}") from None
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


def at_another_size(report: LayerReport, stored: list[Stage]) -> LayerReport:
    """`report`, which is of the first stage's outline, with what only the card knows."""
    first = staged_report(stored[:1])
    modules = {layer["name"]: layer["module"] for layer in first["layers"]}
    for layer in report["layers"]:
        layer["module"] = modules.get(layer["name"])
    report["totals"]["source_parameters"] = first["totals"]["source_parameters"]
    alone = ["This is the cascade's first stage alone."] if len(stored) > 1 else []
    return {**report, "notes": [first["notes"][0], *alone, *report["notes"]]}
