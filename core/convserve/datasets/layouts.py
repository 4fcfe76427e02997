"""A folder whose labels are in class folders, in tables, or in both, as from Kaggle, Roboflow and Tiny-ImageNet."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from convserve.datasets.folders import class_folders, read_folders, subfolders
from convserve.datasets.image_search import is_table_folder
from convserve.datasets.label_tables import table_samples
from convserve.datasets.samples import (
    UNSPLIT,
    Sample,
    Splits,
    UnlabelledError,
    label_names,
    loosely,
    some,
    split_called,
)
from convserve.datasets.table_columns import LABEL_HEADINGS
from convserve.datasets.table_rows import Table, read_rows, split_of_table
from convserve.errors import DataError
from convserve.files import stamp_of
from convserve.terminal import note

MOST_TABLES = 20  # in one folder; more are mostly a caption or a list of boxes for each image
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_NO_LABELS = re.compile(r"(?i)^\.|submission|readme|licen[cs]e|prediction")
_SURELY_LABELS = re.compile(r"(?i)labels|annotations|classes|^train")


def read_layout(folder: Path, classes: Collection[str], class_depth: int | None, multi_label: bool | None) -> Splits:
    """Class folders give the labels, except where there are none, or where a table shows them to be mere storage."""
    root, tables = (folder, []) if class_depth else _find_tables(folder, classes, multi_label)
    splits = table_samples(tables, classes, multi_label) if tables else read_folders(folder, classes, class_depth)
    sorted_splits = {} if tables else dict(splits)
    for child in subfolders(root) if tables and UNSPLIT not in splits else ():
        if (split := split_called(child.name)) and split not in splits:
            if _has_classes(child, classes):
                known = [*classes, *label_names(next(iter(splits.values())))]
                sorted_splits[split] = [sample for part in read_folders(child, known).values() for sample in part]
            elif not any(child in sample.path.parents for samples in splits.values() for sample in samples):
                note(f"Ignored {child}: its images have no labels")
    if multi_label or any(samples[0].tags is not None for samples in splits.values()):
        sorted_splits = {split: _tagged_by_folders(samples) for split, samples in sorted_splits.items()}
    return splits | sorted_splits


def _find_tables(folder: Path, classes: Collection[str], multi_label: bool | None) -> tuple[Path, list[Table]]:
    """The tables that give the labels, with their rows in their splits, and the folder that holds the data."""
    children = subfolders(folder)
    split_folders = {split: child for child in children if (split := split_called(child.name))}
    places = [folder, *(child for child in children if split_called(child.name) or is_table_folder(child))]
    found: list[tuple[str, Table]] = []
    failures: list[DataError] = []
    for file in (file for place in places for file in _tables_in(place)):
        split = (file.parent != folder and split_called(file.parent.name)) or split_of_table(file) or UNSPLIT
        sorted_already = _has_classes(split_folders.get(split, folder), classes)
        if sorted_already and not _SURELY_LABELS.search(file.stem):
            continue
        try:
            table = read_rows(file, multi_label)
        except DataError as error:
            if sorted_already or (file.suffix.lower() == ".txt" and isinstance(error, UnlabelledError)):
                continue
            if split != UNSPLIT and not isinstance(error, UnlabelledError):
                raise
            failures.append(error)
        else:
            if not sorted_already or (table.heading in ("", *LABEL_HEADINGS) and _cuts_across_folders(table)):
                found.append((split, table))
    if found:
        return folder, _chosen(found, failures)
    if len(children) == 1 and not split_folders and not children[0].is_symlink():  # a wrapper, as archives have
        inner = _find_tables(children[0], classes, multi_label)
        if inner[1]:
            return inner
    if failures and not _has_classes(folder, classes):
        raise UnlabelledError(str(failures[0]))
    return folder, []


def _tables_in(folder: Path) -> list[Path]:
    named = sorted(file for file in folder.iterdir() if file.suffix.lower() in _TABLE_SUFFIXES)
    files = [file for file in named if not _NO_LABELS.search(file.name) and file.is_file()]
    return files if len(files) <= MOST_TABLES else [file for file in files if file.suffix.lower() == ".csv"]


def _has_classes(folder: Path, classes: Collection[str]) -> bool:
    names = {loosely(child.name) for child in class_folders(folder)}
    return len(names) > 1 or bool(names & set(map(loosely, classes)))


def _cuts_across_folders(table: Table) -> bool:
    """Whether most images lie in folders that mix labels, as in folders by date or by camera."""
    labels: dict[Path, set[object]] = {}
    for entry in table.entries:
        labels.setdefault(entry.path.parent, set()).add(entry.labels)
    named = {loosely(entry.labels) for entry in table.entries if isinstance(entry.labels, str)}
    mixed = {folder for folder, held in labels.items() if len(held) > 1 and loosely(folder.name) not in named}
    return 2 * sum(entry.path.parent in mixed for entry in table.entries) > len(table.entries)


def _chosen(found: list[tuple[str, Table]], failures: list[DataError]) -> list[Table]:
    """One table for each split. That of a competition's test split has ids and perhaps other facts, but no labels."""
    present = {split for split, _ in found}
    main = "train" if "train" in present else UNSPLIT if UNSPLIT in present else found[0][0]
    heading = next(table.heading for split, table in found if split == main)
    chosen: dict[str, Table] = {}
    for split, table in sorted(found, key=lambda each: each[0] != main):
        if split != main and (split == UNSPLIT or table.heading not in (heading, *LABEL_HEADINGS)):
            note(f"Ignored {table.file}: it does not have the labels of {chosen[main].file.name}")
        elif (rival := chosen.setdefault(split, table)) is not table:
            raise UnlabelledError(f"{rival.file} and {table.file} could both hold the labels; give one of them as DATA")
    note(*(f"Ignored a table: {failure}" for failure in failures))
    note(f"The labels are from {some([table.file for table in chosen.values()])}")
    tables = []
    for split, table in chosen.items():
        own = "train" if split == UNSPLIT and len(chosen) > 1 else split
        entries = [entry._replace(split=own) if entry.split == UNSPLIT else entry for entry in table.entries]
        tables.append(table._replace(entries=entries))
    return tables


def _tagged_by_folders(samples: list[Sample]) -> list[Sample]:
    """An image that lies in several class folders, as CVAT exports it, is one image with all of those labels."""
    sizes = [stamp[1] if (stamp := stamp_of(sample.path)) else 0 for sample in samples]
    repeated = {size for size, count in Counter(sizes).items() if size and count > 1}
    copies: dict[object, list[Sample]] = {}
    for sample, size in zip(samples, sizes, strict=True):
        key = hashlib.sha256(sample.path.read_bytes()).digest() if size in repeated else sample.path
        copies.setdefault(key, []).append(sample)
    return [same[0].tagged(each.name for each in same) for same in copies.values()]
