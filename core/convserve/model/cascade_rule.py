"""Its importers are moving to `subgraphs`."""

from convserve.model.subgraphs import CascadeRule as CascadeRule
