"""Wrapping a foreign graph in convserve's input, output and card. Its weights stay as they are."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from convserve.errors import ModelError, one_line
from convserve.features.embedding import add_embedding
from convserve.imaging.decode import Pixels
from convserve.model.card import DISTANCE_NAME, INPUT_NAME, METADATA_KEY, ModelCard, Stage
from convserve.model.export_advice import class_names
from convserve.model.file import read_model
from convserve.model.labels import Labels
from convserve.report import layer_report
from convserve.runtime.session import open_session
from convserve_export.from_onnx.batching import free_reshapes, mixes_images, one_at_a_time
from convserve_export.from_onnx.input_adapter import InputAdapter, Layout
from convserve_export.from_onnx.metadata import stated_in, still_true
from convserve_export.from_onnx.old_operators import at_runnable_opset, drop_zip_maps, replace_experimental
from convserve_export.from_onnx.output_adapter import OutputAdapter, choose_outputs, score_widths
from convserve_export.graph_edits import editable, tidy
from convserve_export.probabilities import Ending
from convserve_export.size import format_size, swap_advice
from convserve_export.spec import ExportSpec, describe_input
from convserve_export.verify import TOLERANCE, Exported, Reference, probe_images, write_checked

_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the card


def import_onnx(
    source: Path, out: Path, given: ExportSpec, layout: Layout | None = None, output: str | None = None
) -> Exported:
    """Write the ONNX classifier `source` as the model file `out`, if that gives the same answers."""
    proto = _read(source)
    names = class_names(proto.graph)
    drop_zip_maps(proto)
    with _blaming(source):
        proto = at_runnable_opset(proto)
        model = editable(proto)
        replace_experimental(model.graph)
        model.graph.sort()
        input_adapter = InputAdapter.of(model.graph, layout, given)
    old = ModelCard.from_metadata(model.metadata_props, source) if METADATA_KEY in model.metadata_props else None
    card, input_adapter, taken = _describe(source, model, input_adapter, given, old, names)
    pixels = probe_images(card.resize.shape)
    with _blaming(source):
        runs, batch = _run_at_given_size(proto, input_adapter, pixels), input_adapter.batch or 1
        widths = score_widths(model.graph, runs[0], batch)
        positions = [0] if old else choose_outputs(model.graph, widths, card, output)
        ending = Ending(gives_probabilities=True, multi_label=True) if old and old.multi_label else None
        output_adapter = OutputAdapter.of(model.graph, positions, runs, card, batch, ending)
    card = card.model_copy(update={"multi_label": output_adapter.ending.multi_label})
    notes = describe_input(card.resize, input_adapter.mean, input_adapter.std, input_adapter.bgr, taken)
    notes.append(output_adapter.describe())

    # The plainest form that passes wins. Rounding to 8 bits can leave many classes' probabilities far short of 1.
    failure = None
    for unround in (False, True) if output_adapter.rounded else (False,):
        wrapped = _wrap(model, input_adapter, output_adapter, card, unround, bool(old))
        reference = _reference(pixels, input_adapter, output_adapter, unround)
        notes += ["Its softmax is no longer rounded to 8 bits, as the result did not sum to 1."] * unround
        forms = [(wrapped, card, [])] if old else _for_any_batch(wrapped, card, input_adapter.batch, source.name)
        for candidate, its_card, more in forms:
            try:
                return write_checked(ir.to_proto(candidate), its_card, reference, out, notes + more)
            except ModelError as error:
                failure = error
    assert failure is not None
    raise failure


def _read(source: Path) -> onnx.ModelProto:
    """The model with all its weights."""
    proto = read_model(source)
    try:
        onnx.load_external_data_for_model(proto, str(source.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"{source} keeps its weights in another file, which cannot be read: {one_line(error)}"
        ) from None
    if sum(weight.ByteSize() for weight in proto.graph.initializer) > _MOST_BYTES:
        raise ModelError(f"{source} has over 2 GB of weights, which is more than one ONNX file can hold")
    for node in proto.graph.node:
        node.name = node.name or next(iter(node.output), "")  # as the layer report calls it
    return proto


def _describe(
    source: Path,
    model: ir.Model,
    input_adapter: InputAdapter,
    given: ExportSpec,
    old: ModelCard | None,
    names: list[str],
) -> tuple[ModelCard, InputAdapter, set[str]]:
    """The card and the normalising adapter, and the fields of `given` that the file itself filled."""
    fixed, metadata = input_adapter.fixed, model.metadata_props
    if fixed.size and given.size and given.size != fixed.size:
        advice = swap_advice(given.size) if given.size[::-1] == fixed.size else "leave out --size"
        raise ModelError(f"{source} only takes {format_size(fixed.size)} pixels; {advice}")
    if fixed.channels and given.channels not in (None, fixed.channels):
        raise ModelError(f"{source} takes colour images; leave out --grey")
    if old:  # any other metadata is about the graph inside, whose input is no longer the file's
        published = replace(
            ExportSpec.of(old.resize), labels=Labels(old.labels, old.class_ids), multi_label=old.multi_label
        )
    else:
        published = replace(fixed, labels=Labels(names) if names else None).merge(stated_in(metadata))
        if given.labels and given.labels.names != names and sorted(given.labels.names) == sorted(names):
            raise ModelError(f"{source} has these labels inside, in another order; leave out --labels")
    if 1 in (published.channels, given.channels):
        published = replace(published, bgr=None)
    if input_adapter.dtype.is_integer():
        published = replace(published, mean=[0], std=[1])

    spec = given.merge(published)
    producer = f"{model.producer_name or ''} {model.producer_version or ''}".strip() or None
    provenance = {"source": source.name, "producer": producer, "exported_with": f"convserve {version('convserve')}"}
    card, mean, std = spec.resolve(str(source), dict(provenance))
    if old:  # a model file that gets other labels, another resize rule, or its weights back inside
        renewed = {field: getattr(card, field) for field in ("labels", "class_ids", "resize", "multi_label")}
        outdated = {} if card.resize == old.resize and not given.bgr else {"accuracy": None, "thresholds": None}
        card = old.model_copy(update=renewed | outdated)
    with _blaming(source):
        return card, input_adapter.normalising(mean, std, bool(spec.bgr)), given.taken_from(published)


def _run_at_given_size(proto: onnx.ModelProto, input_adapter: InputAdapter, pixels: Pixels) -> list[list[Any]]:
    try:
        return _run_source(proto, input_adapter, pixels)
    except ModelError as error:
        try:
            _run_source(proto, input_adapter, pixels[:1].swapaxes(1, 2))
        except ModelError:
            raise error from None
        raise ModelError(f"{error}; {swap_advice((pixels.shape[2], pixels.shape[1]))}") from None


def _run_source(proto: onnx.ModelProto, input_adapter: InputAdapter, pixels: Pixels) -> list[list[Any]]:
    """Every output for each image, from the graph as it came. A fixed batch is filled with copies."""
    batch = input_adapter.batch or 1
    if not input_adapter.fixed.size:  # a layer that has no output at this size would crash onnxruntime
        pinned = onnx.ModelProto()
        pinned.CopyFrom(proto)
        del pinned.graph.value_info[:]
        declared = next(value for value in pinned.graph.input if value.name == input_adapter.name)
        shape = input_adapter.shape(batch, *pixels.shape[1:])
        declared.CopyFrom(onnx.helper.make_tensor_value_info(input_adapter.name, input_adapter.dtype, shape))
        layer_report(pinned.SerializeToString())
    session = open_session(proto.SerializeToString())
    try:
        return [session.run(None, {input_adapter.name: input_adapter.feed(np.array([one] * batch))}) for one in pixels]
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(f"it fails to run: {one_line(error)}") from None


def _reference(pixels: Pixels, input_adapter: InputAdapter, output_adapter: OutputAdapter, unround: bool) -> Reference:
    reference = output_adapter.reference("its source", pixels)
    if unround:
        return replace(reference, floor=1)  # so the tolerance is absolute, and just over one step of 1/255
    largest = float(np.abs(output_adapter.scores).max())  # large logits are stored in large steps
    if input_adapter.dtype == ir.DataType.FLOAT16 or output_adapter.scores.dtype == np.float16:
        # onnxruntime skips a rounding to float16 where it meets a cast back to float32.
        return replace(reference, tolerance=10 * TOLERANCE + 2e-3 * largest, floor=max(reference.floor, 1e-5))
    return replace(reference, tolerance=TOLERANCE + 1e-5 * largest)


def _wrap(
    model: ir.Model,
    input_adapter: InputAdapter,
    output_adapter: OutputAdapter,
    card: ModelCard,
    unround: bool,
    is_model_file: bool,
) -> ir.Model:
    model, metadata = model.clone(), still_true(model.metadata_props)
    model.metadata_props.clear()
    model.metadata_props.update(metadata)
    graph = model.graph
    if taken := ir.convenience.create_value_mapping(graph).get(INPUT_NAME):
        taken.name = f"source/{INPUT_NAME}"
    own_nodes = list(graph)
    image = ir.val(INPUT_NAME, ir.DataType.UINT8, ["N", *card.resize.shape])
    graph.inputs.pop().replace_all_uses_with(input_adapter.build(graph, image))
    graph.inputs.append(image)
    graph.extend(own_nodes)  # moves them behind the new ones
    if not is_model_file:  # which has the right outputs already
        output_adapter.attach(graph, unround)
    elif card.thresholds is None:  # the distance was fitted with them
        graph.outputs[:] = [value for value in graph.outputs if value.name != DISTANCE_NAME]
    RemoveUnusedOpsetsPass()(tidy(model))
    return model


def _for_any_batch(
    model: ir.Model, card: ModelCard, batch: int | None, name: str
) -> Iterator[tuple[ir.Model, ModelCard, list[str]]]:
    """Forms of `model` that may take any number of images, with their cards and notes. The last is sure to."""
    if not mixes_images(model.graph):
        freed = model.clone()
        free_reshapes(freed.graph, batch or 1)
        yield tidy(freed), card, []
    # The layer report cannot look into a loop, so the card carries that of the graph inside.
    inside = model.clone()
    inside.graph.inputs[0].shape = ir.Shape([batch or 1, *card.resize.shape])
    inside.graph.outputs[0].shape = ir.Shape([batch or 1, len(card.labels)])
    proto = ir.to_proto(inside)
    stage = Stage.model_validate({"name": name, "share": 1, "report": layer_report(proto.SerializeToString())})
    add_embedding(proto)
    note = "It runs the images of a batch one at a time, as its graph would otherwise fail or mix them."
    yield one_at_a_time(ir.from_proto(proto), batch or 1), card.model_copy(update={"stages": [stage]}), [note]


@contextlib.contextmanager
def _blaming(source: Path) -> Iterator[None]:
    try:
        yield
    except (ModelError, ir.passes.PassError, ir.serde.SerdeError) as error:
        raise ModelError(f"cannot export {source}: {error}") from None
