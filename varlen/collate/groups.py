"""Field groups. A leader and its followers share one truncation and one placement."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from varlen._util.draws import NO_KEYS, RowKeys
from varlen.collate.alternatives import equal_after_cut, sampled_rows
from varlen.collate.derive import FieldResult
from varlen.collate.field import CompiledField
from varlen.collate.gather import BadSamples, map_or_raise
from varlen.collate.work import GroupRows, Work, owners_of
from varlen.kinds.image.stacks import Planar
from varlen.kinds.reader import ColumnMemo
from varlen.kinds.tokens import Tokens
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import UNMARKED, Drawn, of_sound
from varlen.layout.place import Placer
from varlen.layout.truncation import Pieces
from varlen.policies import Truncator
from varlen.recipe.batching import Batching
from varlen.recipe.registry import POLICIES
from varlen.recipe.schema import Field


def has_loss_mask(field: Field) -> bool:
    """Whether a text's samples say which of their tokens are learned."""
    return any(field.option(key) for key in ("is_supervised", "parts", "chat"))


class FieldGroup:
    """A leader and its followers. A label is a group by itself, with neither a truncator nor a placer."""

    def __init__(self, leader: CompiledField, followers: list[CompiledField], batching: Batching, train: bool) -> None:
        kind, field, pack = leader.kind, leader.field, batching.pack
        self.concat = batching.concat and kind.sequence
        self.name, self.leader, self.followers, self.members = leader.name, leader, followers, [leader, *followers]
        self.truncator: Truncator | None = None
        self.placer: Placer | None = None
        self.special_tokens = kind.special_tokens if isinstance(kind, Tokens) else UNMARKED  # those that a string gets
        self.draw = kind.draw if isinstance(kind, Planar) and kind.draws else None
        if kind.sequence:
            row, targets = pack if isinstance(pack, int) else None, leader.targets
            if self.concat:  # documents are truncated whole, however short or long, and only their parts are shifted
                row, has_mask = None, has_loss_mask(field)
                targets = targets and replace(targets, shift=False, if_none=targets.if_none if has_mask else "keep")
            stride = math.lcm(*(each.field.ratio.denominator for each in followers))
            loss_mask = any(each.field.follow_only for each in followers)
            tail_if_complete = isinstance(kind, Tokens) and kind.tail_if_complete
            self.truncator = Truncator(
                field, self.special_tokens, tail_if_complete, targets, row, train, stride, loss_mask
            )
            self.placer = Placer(field, pack)
        self.sampled = field.sampled
        self.varies = bool(self.sampled) or any(member.kind.varies for member in self.members)
        self._train = train
        self._compares_rows = bool(field.alternatives and kind.tokenized and not POLICIES[field.length.chosen].random)
        self._draws_in_write = bool(self.draw) or any(
            each.kind.augment or (each.targets and each.targets.objective == "masked") for each in self.members
        )
        # With a list of keys under `each`, all the rows of one key come before those of the next.
        self.rows_by_key = bool(field.alternatives and not field.alternatives.counted)

    def read(self, samples: Sequence[object], form: type | None, memo: ColumnMemo | None) -> GroupRows:
        leader = self.leader.reader.read(samples, form, None, memo)
        columns = [leader]
        for follower in self.followers:
            columns.append(follower.reader.read(samples, form, leader, memo))
            if following := follower.following:
                following.match(columns[-1], leader)
        return GroupRows(columns, None, None if leader.counts is None else owners_of(leader.counts))

    def truncate(self, work: Work, read_energy: bool) -> None:
        """Give the rows of a sequence field their truncation, and note what is wrong with them so far."""
        rows = work.groups[self.name]
        for member, column in zip(self.members, rows.columns):
            if column.faults:
                work.add_faults(member.name, column.faults, rows.owners)
        if self.truncator:
            column, length, planes = rows.columns[0], self.leader.field.length, self.leader.kind.planes
            keys = work.keys(self.name, rows) if length.max else NO_KEYS
            rows.truncation = truncation = self.truncator.truncate(column, keys, read_energy)
            if planes.tile_overlap is not None:
                truncation.splits = planes.tilings(column, length)
            if self._compares_rows and truncation.cuts:
                truncation.faults = equal_after_cut(rows, truncation, self.rows_by_key) | truncation.faults
            if truncation.faults:
                work.add_faults(self.name, truncation.faults, rows.owners)

    def vary(self, work: Work) -> None:
        """Draw the alternatives that `sample` gives, and each value that varies. A follower gets its leader's key."""
        rows = work.groups[self.name]
        if self.sampled:
            keys = RowKeys(work.draws, f"{self.name}.sample", work.kept, None) if self._train else None
            rows = work.groups[self.name] = sampled_rows(rows, self.sampled, keys)
        for at, member in enumerate(self.members):
            if member.kind.varies:
                rows.columns[at] = _drawn(rows.columns[at], work.keys(self.name, rows))
            if following := member.following:
                following.match(rows.columns[at], rows.columns[0])

    def piece_counts(self, work: Work) -> list[int]:
        """For each entry, how many pieces its sample has."""
        splits = getattr(work.groups[self.name].truncation, "splits", None) or {}
        return [splits[at].pieces if at in splits else 1 for at in range(len(work.kept))]

    def split(self, work: Work, asked: Pieces | None) -> None:
        """Give `work` an entry for each piece that is `asked` for, or for every piece. Other fields are repeated."""
        if asked is None:
            counts = self.piece_counts(work)
            asked = Pieces([work.kept[at] for at in owners_of(counts)], [at for count in counts for at in range(count)])
        work.pieces = work.select_pieces(asked).numbers
        rows = work.groups[self.name]
        if self.truncator and rows.truncation and work.pieces:
            rows.truncation = self.truncator.truncate_pieces(rows.columns[0], rows.truncation, work.pieces)

    def alternative_lengths(self, rows: GroupRows) -> list[Sequence[int]]:
        """With `each`: the steps of each sample's rows; with `sample`, of the longest rows that a draw can give."""
        assert self.truncator and rows.truncation
        if not self.sampled:
            return rows.by_sample(rows.truncation.lengths)
        # A prompt that alternatives share is cut less where the longest is not drawn, so only the limit is sure.
        most, shift = self.leader.field.length.max, self.truncator.shift
        bounds = rows.by_sample([min(max(length - shift, 0), most or length) for length in rows.columns[0].lengths])
        return [(sorted(own, reverse=True) if self._train else own)[: self.sampled] for own in bounds]

    def sample_lengths(self, rows: GroupRows) -> list[int]:
        """Each sample's planned steps, over all its pieces or alternatives."""
        assert self.truncator and rows.truncation
        if rows.owners is not None:
            return list(map(sum, self.alternative_lengths(rows)))
        if not (splits := rows.truncation.splits):
            return rows.truncation.lengths
        return [
            splits[at].total - self.truncator.shift * splits[at].pieces if at in splits else length
            for at, length in enumerate(rows.truncation.lengths)
        ]

    def validate(self, work: Work) -> None:
        """Find what fill would reject among the values in memory, and drop those samples before the next field."""
        for at, member in enumerate(self.members):
            work.drop_faulty()
            rows = work.groups[self.name]
            try:
                values = rows.columns[at].values
                if member.kind.sequence and rows.truncation:
                    values = member.kept(rows.columns[at], rows.columns[0], rows.truncation)
                if member.field.dtype and not member.in_batch:
                    map_or_raise(member.writer.validate, values)
            except BadSamples as bad:
                work.add_faults(member.name, bad.faults, rows.owners)

    def write(self, work: Work, outputs: dict[str, object], results: dict[str, FieldResult]) -> bool:
        """Place, fill and derive each field, and keep the result of each sequence. False if a sample is at fault."""
        rows, member = work.groups[self.name], self.leader
        if self.rows_by_key:
            rows = rows.key_by_key()
        leader, truncation, first = rows.columns[0], rows.truncation, None
        try:
            if not (self.placer and truncation):
                member.write_labels(outputs, leader)
                return True
            place = self.placer.place(truncation.lengths)
            keys = work.keys(self.name, rows) if self._draws_in_write else NO_KEYS
            if self.draw:
                truncation = self.draw(
                    {each.name: own for each, own in zip(self.members, rows.columns)}, truncation, keys
                )
                if truncation.faults:
                    raise BadSamples(truncation.faults)
            for member, column in zip(self.members, rows.columns):
                if member.kind.sequence:
                    result = FieldResult(
                        member.kind, member.writer.allocator, column, leader, truncation, place, rows.owners
                    )
                    member.write(outputs, result, first, keys)
                    results[member.name], first = result, first or result
                else:
                    labels = member.in_batch(column, leader, truncation, place) if member.in_batch else column
                    member.write_labels(outputs, labels)
        except BadSamples as bad:
            work.add_faults(member.name, bad.faults, rows.owners)
            return False
        return True


def _drawn(column: Column, keys: RowKeys) -> Column:
    def draw(at: int) -> Drawn:
        marks = column.marks_at(at)
        if (vary := of_sound(marks).vary) is None:
            return Drawn(column.values[at], marks)
        value, own = vary(keys, at)
        return Drawn(value, replace(own, protected=marks.protected))

    faults: Faults = {}
    drawn = try_each(draw, range(len(column.values)), faults, Drawn([], UNMARKED))
    values, marks = [each.value for each in drawn], [each.marks for each in drawn]
    return Column(values, list(map(len, values)), marks, faults, column.absent, column.counts)
