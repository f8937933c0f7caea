"""The model that a new run starts from, with the privacy that it has already cost."""

from dataclasses import dataclass

from pipelines.dataset.file_operations import is_file
from trainer.config import CoreConfig
from trainer.errors import TrainingError
from trainer.files import read_json
from trainer.models.locate import Location
from trainer.models.starting import load_base_model
from trainer.models.storage import Model
from trainer.run_paths import STATEMENT_FILE
from trainer.runs.statement import Statement
from trainer.runs.verification import check_release

# A key in a release's config.json. It survives a save by transformers, which leaves privacy.json behind.
LINEAGE_MARK = "usertune_trained_on_user_data"


@dataclass(frozen=True)
class StartingPoint:
    """A starting model and where it was found. `ancestor` is its statement, if it is a release of usertune's."""

    model: Model
    location: Location
    ancestor: Statement | None

    @property
    def private_charge_ids(self) -> tuple[str, ...]:
        """The ids of the model's charges for users' data. Whatever is measured on the model depends on that data."""
        charges = self.ancestor.charges if self.ancestor else []
        return tuple(charge.id for charge in charges if charge.kind != "public")


def open_starting_point(config: CoreConfig) -> StartingPoint:
    """Loads a config's starting model, and finds and checks what it has cost. A model from scratch cost nothing."""
    model, location = load_base_model(config)
    ancestor = _read_ancestor(location) if config.model.name else None
    return StartingPoint(model, location, ancestor)


def _read_ancestor(location: Location) -> Statement | None:
    """Returns a pretrained model's statement. A model that usertune did not train has none, and counts as public."""
    folder = location.folder
    if is_file(folder / STATEMENT_FILE):
        # From the hub come only the files that training reads.
        statement, _ = check_release(folder, complete=location.hub_name is None)
        return statement
    if read_json(folder / "config.json").get(LINEAGE_MARK):
        raise TrainingError(
            f"{folder} was trained on users' data but has lost its {STATEMENT_FILE}, so its cost is "
            "unknown. Start from the original release."
        )
    return None
