"""Several sources of labelled images as one data set, such as the old data and a folder of corrected captures."""

from collections.abc import Sequence
from pathlib import Path

from convserve.datasets.samples import UNSPLIT, Dataset, Sample, Splits, label_names, loosely


def merged(datasets: Sequence[Dataset], classes: Sequence[str] = ()) -> Dataset:
    """A source without splits is for training. A file in several sources has the label and split of the last.

    A class that differs only in case or separators from one of `classes`, or of an earlier source, is that class.
    """
    known, multi_label = list(classes), any(dataset.multi_label for dataset in datasets)
    unsplit = UNSPLIT if all(UNSPLIT in dataset.splits for dataset in datasets) else "train"
    splits: Splits = {}
    for dataset in datasets:
        samples = [sample for part in dataset.splits.values() for sample in part]
        spelling = _spellings(label_names(samples), known)
        known += sorted(set(spelling.values()) - set(known))
        if splits:
            again = {_place(sample) for sample in samples}
            splits = {split: [each for each in part if _place(each) not in again] for split, part in splits.items()}
        for split, part in dataset.splits.items():
            splits.setdefault(unsplit if split == UNSPLIT else split, []).extend(
                each.tagged(map(spelling.__getitem__, each.labels))
                if multi_label
                else each._replace(name=spelling[each.name])
                for each in part
            )
    name = " + ".join(dataset.name for dataset in datasets)
    return Dataset(name, {split: part for split, part in splits.items() if part})


def _spellings(names: list[str], known: list[str]) -> dict[str, str]:
    """Single letters are left alone, as A and a may well be two classes."""
    alike: dict[str, list[str]] = {}
    for label in sorted(set(known) - set(names)):
        alike.setdefault(loosely(label), []).append(label)
    new = set(names) - set(known)
    found = {name: alike.get(loosely(name), []) for name in new if len(name) > 1}
    return {name: found[name][0] if len(found.get(name, ())) == 1 else name for name in names}


def _place(sample: Sample) -> Path:
    return sample.path.resolve()
