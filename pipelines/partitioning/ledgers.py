"""What `prepare` does about a dataset's ledger: ties the two, and lists the releases that an erasure comes after."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.errors import printable
from pipelines.dataset.file_operations import is_file
from pipelines.dataset.ledger.events import Spend
from pipelines.dataset.ledger.log import LedgerLog
from pipelines.dataset.ledger.ties import (
    check_is_tied_ledger,
    ledger_beside,
    ledger_of,
    remember_tie,
    remembered_tie,
    warn_of_spends_left_behind,
    warn_of_unrecorded,
)
from pipelines.dataset.manifest import MANIFEST_FILE, LedgerTie, Manifest, read_manifest
from pipelines.dataset.mistakes import folders_beside, sample_of_inputs
from pipelines.dataset.paths import PathLike, locate

_log = logging.getLogger("usertune.prepare")


def tie_for(
    out: UPath, ledger: PathLike | LedgerTie | None, is_public: bool, shards: Iterable[UPath] = ()
) -> LedgerTie | None:
    """Returns the tie to the `ledger`, which is made if it is new. `shards` are inputs that may be another dataset's.

    Without a ledger, a new folder takes the tie of that other dataset.
    """
    if is_public:
        if ledger is not None:
            raise DataError("A public corpus has no users, and costs no privacy. Leave out --ledger.")
        return None
    earlier = remembered_tie(out) if out.is_dir() else None
    sources = {shard.parent for shard in shards if is_file(shard.parent / MANIFEST_FILE)}
    if ledger is None:
        tie = None if earlier else _tie_of(sources)
    else:
        tie = ledger if isinstance(ledger, LedgerTie) else _tie_to(locate(ledger), out, earlier)
    ledger_after = _place_of(tie or earlier, out)
    for old in {_place_of(earlier, out), *(_place_of(remembered_tie(source), source) for source in sources)}:
        if ledger_after:
            warn_of_spends_left_behind(old, ledger_after)
    return tie


def _place_of(tie: LedgerTie | None, dataset: UPath) -> UPath | None:
    return UPath(tie.path) if tie else ledger_beside(dataset)


def _tie_to(ledger: UPath, out: UPath, earlier: LedgerTie | None) -> LedgerTie:
    log = LedgerLog(ledger)
    if f"{log.folder}/".startswith(f"{out}/"):
        raise DataError(f"--ledger lies inside --out, which a new dataset replaces. Choose a place outside {out}.")
    history = log.read()
    if earlier and earlier.path == str(log.folder):
        check_is_tied_ledger(history, earlier, out)
    if history is None:
        history = log.read_or_create()
        _log.warning("Started a new ledger, with no cap. To set one: usertune ledger %s --cap-epsilon E", log.folder)
    return LedgerTie(path=str(log.folder), id=history.id)


def settle_tie(out: UPath, work: UPath, asked_for: LedgerTie | None, is_public: bool) -> LedgerTie | None:
    """Returns the tie for the dataset that is about to replace any in `out`, and remembers it there.

    It is the one that was asked for, or else the folder's last, or else one to a capped ledger beside the folder.
    """
    if is_public:
        return None
    tie = asked_for or remembered_tie(out) or _tie_to_a_cap_beside(out)
    if tie:
        remember_tie(out, work, tie)
    return tie


def _tie_of(datasets: Iterable[UPath]) -> LedgerTie | None:
    ties = set(map(remembered_tie, datasets)) - {None}
    if len(ties) > 1:
        raise DataError("The inputs come from datasets with different ledgers. Name the one for all of them: --ledger.")
    return next(iter(ties), None)


def _tie_to_a_cap_beside(dataset: UPath) -> LedgerTie | None:
    folder = ledger_beside(dataset)
    with contextlib.suppress(DataError, OSError):  # `start_own_ledger` says what is wrong with it.
        history = LedgerLog(folder).read() if folder else None
        if history and history.cap:
            return LedgerTie(path=str(folder), id=history.id)
    return None


def start_own_ledger(dataset: UPath, manifest: Manifest) -> None:
    """Makes the ledger beside a private dataset that is tied to no other."""
    folder = ledger_beside(dataset)
    if manifest.public or manifest.ledger or folder is None:
        return
    try:
        LedgerLog(folder).read_or_create()
    except DataError as error:  # The dataset is finished. Whatever spends on it will stop.
        _log.warning("Warning: %s", error)
    except Exception as error:
        if not is_storage_failure(error):
            raise
        warn_of_unrecorded(dataset, error)


def earlier_releases(dataset: UPath, manifest: Manifest) -> list[dict[str, Any]]:
    """Returns the releases that were trained on other versions of this data, oldest first.

    They come from the dataset's ledger, and from those of the datasets beside it that were made from the same files.
    """
    releases = {}
    for folder in _ledgers_of_the_same_people(dataset, manifest):
        try:
            history = LedgerLog(locate(folder)).read()
        except (DataError, OSError) as error:
            _log.warning("Warning: the list of earlier releases may be incomplete. %s", printable(str(error)))
            continue
        for time, spend in history.events(Spend) if history else ():
            if spend.release and spend.fingerprint != manifest.fingerprint:
                releases[spend.release] = {"release": spend.release, "date": time.date().isoformat()}
    return sorted(releases.values(), key=lambda release: release["date"])


def _ledgers_of_the_same_people(dataset: UPath, manifest: Manifest) -> list[UPath]:
    ledgers = [ledger_of(dataset, manifest), ledger_beside(dataset)]
    for folder in folders_beside(dataset):
        with contextlib.suppress(DataError, OSError):  # it is not a dataset, or no longer there
            other = read_manifest(folder)
            if sample_of_inputs(manifest).overlaps(sample_of_inputs(other)):
                ledgers.append(ledger_of(folder, other))
    return list(dict.fromkeys(ledger for ledger in ledgers if ledger is not None))
