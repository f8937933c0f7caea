"""What a sweep has paid in advance for one of its runs, and how that shows in the run's charges."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainer.errors import TrainingError
from trainer.privacy.charges import Charge, added_groups
from trainer.privacy.disclosures import with_charged_choice
from trainer.runs.spec import RunSpec, format_version_for


class Booking(NamedTuple):
    """The charges for the runs that a sweep has fixed together."""

    # One for the runs, and a second if their private scores fall on other users. With none, the run pays for itself.
    charges: tuple[Charge, ...]
    # Whether the sweep may spend nothing more, because it has a total or its releases state its cost.
    is_closed: bool = False
    # If the sweep chooses by private scores, each release states its whole cost, and what any of its runs leaves out.
    is_stated_by_releases: bool = False
    not_covered: tuple[str, ...] = ()
    # Is called once the run has begun, and before it draws any noise.
    note_run: Callable[[], None] = lambda: None

    def applied_to(self, spec: RunSpec) -> RunSpec:
        """Returns the spec that a new run of the sweep begins with."""
        charges = self.charges_of(spec)
        counted = [charge for group in added_groups(charges) for charge in group]
        if self.is_closed and any(charge.part_of for charge in counted):
            raise TrainingError(
                "This run's noise is no longer what its sweep has paid for, as after an upgrade of usertune. "
                "Finish the sweep with the version that began it."
            )
        if not self.is_stated_by_releases:
            return spec
        not_covered = with_charged_choice([*spec.not_covered, *self.not_covered])
        changes = {"charges": charges, "not_covered": not_covered, "format_version": format_version_for(charges)}
        return spec.model_copy(update=changes)

    def charges_of(self, spec: RunSpec) -> list[Charge]:
        """Returns a run's charges with the sweep's before its own, which are marked as part of those."""
        if spec.charge.part_of or not (self.charges and spec.charge.mechanism):
            return spec.charges
        own = spec.own_charges
        return [*spec.charges[: -len(own)], *self.charges, *_as_parts(own, self.charges)]


def _as_parts(own: Sequence[Charge], sweep: Sequence[Charge]) -> list[Charge]:
    payer_by_kind = {"training": sweep[0], "score": sweep[-1]}
    return [charge.model_copy(update={"part_of": payer_by_kind[charge.kind].id}) for charge in own]
