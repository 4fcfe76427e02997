"""From the rows of one or more tables to samples, with one label each or with several."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from convserve.datasets.samples import Sample, Splits, UnlabelledError
from convserve.datasets.table_rows import Entry, Table
from convserve.datasets.tags import split_cells
from convserve.errors import DataError
from convserve.terminal import note

# Below this, images whose rows differ may well be slips, not a row for each tag.
FEWEST_TAGGED, LEAST_TAGGED_SHARE = 3, 0.1

_Rows = list[tuple[Entry, frozenset[str]]]  # all that is said of one image


def table_samples(tables: Sequence[Table], classes: Collection[str], multi_label: bool | None) -> Splits:
    """The tables are judged together, as a small split may have no image with several labels."""
    note(*(line for table in tables for line in table.notes))
    images = _labels_of_images(tables, classes, multi_label)
    labelled = {rows[0][0].split for rows in images if any(labels for _, labels in rows)}
    if not labelled:
        raise UnlabelledError(f"no image in {tables[0].file} has a label")
    for split in {rows[0][0].split for rows in images} - labelled:
        note(f"Ignored the {split} split: its images have no labels")
    images = [rows for rows in images if rows[0][0].split in labelled]
    if multi_label is None and (multi_label := _is_multi_label(images, any(each.has_annotators for each in tables))):
        note(f"Images in {tables[0].file} have several labels, so this is multi-label data")

    splits: Splits = {}
    for rows in images:
        entry, labels = rows[0][0], frozenset().union(*(labels for _, labels in rows))
        sample = Sample(entry.path, min(labels, default=""), group=entry.group)
        if not multi_label and len(labels) > 1:
            raise DataError(
                f"{_several(rows)}; a single-label model takes one, so keep one, or train with --multi-label"
            )
        if labels or (multi_label and entry.labels is not None):
            splits.setdefault(entry.split, []).append(sample.tagged(labels) if multi_label else sample)
        else:
            note(f"Left out line {entry.line} of {entry.file}: {entry.image} has no label")
    return {split: sorted(samples) for split, samples in splits.items()}  # sorting the sheet must not change a run


def _labels_of_images(tables: Sequence[Table], classes: Collection[str], multi_label: bool | None) -> list[_Rows]:
    images: dict[object, list[Entry]] = {}
    for entry in (entry for table in tables for entry in table.entries):
        images.setdefault((entry.split, entry.path), []).append(entry)
    cells = {entry.labels for entries in images.values() for entry in entries if isinstance(entry.labels, str)}
    row_for_each = _are_many(
        sum(len({each.labels for each in entries}) > 1 for entries in images.values()), len(images)
    )
    lists = split_cells(tables[0].file, tables[0].heading, cells, classes, multi_label, row_for_each)

    def written(entry: Entry) -> Sequence[str]:
        return lists[entry.labels] if isinstance(entry.labels, str) else entry.labels or ()

    spelling = _usual_spellings(label for table in tables for entry in table.entries for label in written(entry))
    return [
        [(entry, frozenset(spelling[label] for label in written(entry) if label)) for entry in entries]
        for entries in images.values()
    ]


def _is_multi_label(images: list[_Rows], has_annotators: bool) -> bool:
    if any(len(labels) > 1 for rows in images for _, labels in rows):
        return True
    if differing := [rows for rows in images if len({labels for _, labels in rows if labels}) > 1]:
        if _are_many(len(differing), len(images)) and not has_annotators:
            return True
        raise DataError(f"{_several(differing[0])}; keep one, or add --multi-label if an image may have several labels")
    if blank := [entry for rows in images for entry, _ in rows if entry.labels == ()]:
        raise DataError(
            f"line {blank[0].line} of {blank[0].file} marks no label, and no row marks several; add --multi-label if "
            "an image may have none, or --single-label to leave such rows out"
        )
    return False


def _are_many(tagged: int, images: int) -> bool:
    return tagged >= max(FEWEST_TAGGED, LEAST_TAGGED_SHARE * images)


def _several(rows: _Rows) -> str:
    said = {label: entry for entry, labels in reversed(rows) for label in sorted(labels)}
    first, second, *_ = sorted(said, key=lambda label: said[label].line)
    entry = said[first]
    return f"{entry.file} calls {entry.image} {first!r} on line {entry.line} and {second!r} on line {said[second].line}"


def _usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Spreadsheets and people capitalise at will, so Cat is cat. Single letters keep their case: A is not a."""
    usual: dict[str, str] = {}
    return {
        label: usual.setdefault(" ".join(label.casefold().split()) if len(label) > 1 else label, label)
        for label, _ in Counter(labels).most_common()
    }
