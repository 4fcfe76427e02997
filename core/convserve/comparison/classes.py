"""The classes of two models as one list. They meet by name, never by position."""

from collections import deque
from collections.abc import Callable, Sequence

from convserve.datasets.samples import composed, loosely
from convserve.datasets.truths import label_indices
from convserve.model.card import ModelCard


class JointClasses:
    """The old model's classes in its order, and then those that only the new one has."""

    def __init__(self, old: ModelCard, new: ModelCard) -> None:
        self._old, self._new = old, new
        joint: dict[int, int] = {}
        old_ids, new_ids = old.class_ids or (), new.class_ids or ()
        for old_names, new_names, spell in (
            (old_ids, new_ids, composed),
            (old.labels, new.labels, composed),
            (old.labels, new.labels, loosely),
            (old_ids, new.labels, composed),  # a model that was trained on folders named by id
            (old.labels, new_ids, composed),
        ):
            _pair(old_names, new_names, spell, joint)
        added = [index for index in range(len(new.labels)) if index not in joint]
        joint |= {index: len(old.labels) + place for place, index in enumerate(added)}
        self.labels = [*old.labels, *(new.labels[index] for index in added)]
        self.of_old = list(range(len(old.labels)))  # the place in `labels` of each of a model's outputs
        self.of_new = [joint[index] for index in range(len(new.labels))]
        self.shared = set(self.of_old) & set(self.of_new)

    def find(self, names: list[str]) -> dict[str, int]:
        """The place of each of the data's names that either model knows."""
        new = {name: self.of_new[index] for name, index in label_indices(names, self._new).items()}
        return new | label_indices(names, self._old)


def _pair(old: Sequence[str], new: Sequence[str], spell: Callable[[str], str], joint: dict[int, int]) -> None:
    """Among the classes that have no partner yet. Names that a model has twice pair off in order."""
    taken, free = set(joint.values()), dict[str, deque[int]]()
    for index, name in enumerate(old):
        if index not in taken:
            free.setdefault(spell(name), deque()).append(index)
    for index, name in enumerate(new):
        if index not in joint and (partners := free.get(spell(name))):
            joint[index] = partners.popleft()
