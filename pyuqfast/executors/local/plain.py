"""The plain backend: full, unpadded forward passes, for models that the shared one cannot run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor

from pyuqfast._C import TokenTree
from pyuqfast.executors.local.models.info import ModelInfo
from pyuqfast.executors.local.models.view import view_of
from pyuqfast.executors.local.transfer import to_device

_PASS_TOKENS = 4096

# A row of logits: the node that it follows, and the last node of the sequence that it is read in.
# The two differ only for a model whose logits depend on the sequence's length.
_Key = tuple[int, int]


class PlainBackend:
    incremental = False

    def __init__(self, model: ModelInfo, tree: TokenTree) -> None:
        self._model, self._tree, self.pass_tokens = model, tree, _PASS_TOKENS
        self._by_length = model.length_dependent

    def row_keys(self, nodes: list[int], ends: list[int]) -> list[_Key]:
        return list(zip(nodes, ends if self._by_length else nodes, strict=True))

    def logits(self, keys: list[_Key]) -> Iterator[tuple[Sequence[_Key], Tensor]]:
        # Only sequences of one length share a pass: padding could reach a window or a recurrence.
        for length, sequences in self._sequences(keys).items():
            first = min(self._tree.positions([node for _, part in sequences for node, _ in part]))
            made = length - first if self._model.keeps_logits else length
            size = max(1, min(self.pass_tokens // length, self._model.max_logit_rows // made))
            for start in range(0, len(sequences), size):
                yield self._forward(sequences[start : start + size], length - first)

    def _sequences(self, rows: Sequence[_Key]) -> dict[int, list[tuple[int, list[_Key]]]]:
        """By length: the last node of each sequence to forward, and the rows that it serves."""
        tree, own_end = self._tree, self._by_length
        left = set(rows)
        sequences = defaultdict(list)
        for row in sorted(rows, key=lambda row: -tree.positions(row)[1]):
            if row in left:
                end = row[1]
                on_the_way = ((node, end if own_end else node) for node in tree.lineage(end))
                served = [other for other in on_the_way if other in left]
                left.difference_update(served)
                sequences[tree.positions([end])[0] + 1].append((end, served))
        return sequences

    def _forward(
        self, sequences: list[tuple[int, list[_Key]]], tail: int
    ) -> tuple[list[_Key], Tensor]:
        tree, device = self._tree, self._model.device
        tokens = [tree.tokens(tree.lineage(end)) for end, _ in sequences]
        options = {"logits_to_keep": tail} if self._model.keeps_logits else {}
        # A new view for each pass, since dynamic RoPE remembers the longest sequence so far.
        output = view_of(self._model.module)(
            input_ids=to_device(tokens, device), use_cache=False, return_dict=True, **options
        )
        rows = [row for _, served in sequences for row in served]
        which = [i for i, (_, served) in enumerate(sequences) for _ in served]
        from_end = [p - len(tokens[0]) for p in tree.positions([node for node, _ in rows])]
        return rows, output.logits[to_device(which, device), to_device(from_end, device)]
