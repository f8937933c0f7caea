"""The model that a new run starts from, with the privacy that it has already cost."""

import logging
from dataclasses import dataclass

from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.config import CoreConfig
from trainer.errors import TrainingError
from trainer.files import read_json
from trainer.models.locate import ADAPTER_CONFIG, CONFIG_FILES, Location, locate
from trainer.models.starting import load_base_model
from trainer.models.storage import Model
from trainer.privacy.charges import Charge
from trainer.run_paths import STATEMENT_FILE
from trainer.runs.statement import Statement
from trainer.runs.verification import check_release

log = logging.getLogger("usertune")

# A key in a release's configs. It survives a save by transformers or PEFT, which leave privacy.json behind.
LINEAGE_MARK = "usertune_trained_on_user_data"
# Before adapters had that mark, their configs had exactly these keys. PEFT itself always writes more.
_KEYS_OF_UNMARKED_ADAPTERS = {
    *("peft_type", "task_type", "modules_to_save", "base_model_name_or_path", "r", "lora_alpha", "lora_dropout"),
    *("target_modules", "fan_in_fan_out", "bias"),
}
_UNKNOWN_BASE = (
    "Training started from an adapter that another tool made, for a model that could not be found. That model is taken "
    "to be public. If it was trained on users' data, that cost is not included."
)


@dataclass(frozen=True)
class StartingPoint:
    """A starting model, where it was found, and its digest."""

    model: Model
    location: Location
    digest: str
    # The statements of the releases that it is made from. An adapter's comes after its base's.
    ancestors: tuple[Statement, ...]
    # Whether it is an adapter that was trained on a model of which nothing is known.
    has_unknown_ancestor: bool = False

    @property
    def charges(self) -> list[Charge]:
        """All that the model has cost. What an adapter inherited from its base counts once."""
        return list(dict.fromkeys(charge for ancestor in self.ancestors for charge in ancestor.lineage))

    @property
    def not_covered(self) -> list[str]:
        """The sentences in which its ancestors say what their guarantee does not cover."""
        inherited = [sentence for ancestor in self.ancestors for sentence in ancestor.not_covered]
        return inherited + ([_UNKNOWN_BASE] if self.has_unknown_ancestor else [])

    @property
    def private_charge_ids(self) -> tuple[str, ...]:
        """The ids of the model's charges for users' data. Whatever is measured on the model depends on that data."""
        return tuple(charge.id for charge in self.charges if charge.kind != "public")


def open_starting_point(config: CoreConfig) -> StartingPoint:
    """Loads a config's starting model, and finds and checks what it has cost. A model from scratch cost nothing."""
    model, location = load_base_model(config)
    # This reads every weight, after which none can change unnoticed. So it comes before the statements are checked.
    digest = model.digest()
    replaced_base, is_unknown = None, False
    try:
        replaced_base = _replaced_base(location)
    except TrainingError as error:
        is_unknown = True
        log.warning("Warning: %s The release will say so. The cause: %s", _UNKNOWN_BASE, error)
    parts = [replaced_base, location.base, location] if config.model.name else []
    ancestors = tuple(statement for part in parts if part and (statement := _read_ancestor(part)))
    start = StartingPoint(model, location, digest, ancestors, is_unknown)
    if len({charge.id for charge in start.charges}) < len(start.charges):
        raise TrainingError(
            f"The adapter in {location.reference} and its base are, or descend from, different releases of one run. "
            "Their noise cancels, so together they have no guarantee. Give the base that the adapter was trained on."
        )
    return start


def _replaced_base(location: Location) -> Location | None:
    """Returns the base that another tool's adapter names, if it is being put on another. Raises if that is lost.

    The adapter has learnt from the model that it was trained on, so it carries that model's cost wherever it goes.
    """
    if not location.base or is_file(location.folder / STATEMENT_FILE):
        return None
    config = read_json(location.folder / ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    if not name or name == location.base.reference:
        return None
    return locate(str(name), [*CONFIG_FILES, "tokenizer_config.json", STATEMENT_FILE], config.get("revision"))


def was_made_by_usertune(location: Location) -> bool:
    """Returns whether a model, or the base under it, is one of our releases or shows that it comes from one."""
    folders = [part.folder for part in (location, location.base) if part]
    return any(is_file(folder / STATEMENT_FILE) or _comes_from_a_release(folder) for folder in folders)


def _read_ancestor(location: Location) -> Statement | None:
    """Returns a pretrained model's statement. A model that usertune did not train has none, and counts as public."""
    folder = location.folder
    if is_file(folder / STATEMENT_FILE):
        # From the hub come only the files that training reads.
        statement, _ = check_release(folder, complete=location.hub_name is None)
        return statement
    if _comes_from_a_release(folder):
        raise TrainingError(
            f"{location.reference} comes from a model that was trained on users' data, but has lost its "
            f"{STATEMENT_FILE}, so its cost is unknown. Start from the original release."
        )
    return None


def _comes_from_a_release(folder: UPath) -> bool:
    """Returns whether anything shows that a folder without a statement was made from one of our releases."""
    model_config, tokenizer_config, adapter_config = (
        read_json(folder / name) if is_file(folder / name) else {}
        for name in ("config.json", "tokenizer_config.json", ADAPTER_CONFIG)
    )
    if any(
        notes.get(LINEAGE_MARK) for notes in (model_config, tokenizer_config, adapter_config.get("auto_mapping") or {})
    ):
        return True
    lies_in_a_release = bool(adapter_config) and is_file(folder.parent / STATEMENT_FILE)
    return lies_in_a_release or adapter_config.keys() == _KEYS_OF_UNMARKED_ADAPTERS
