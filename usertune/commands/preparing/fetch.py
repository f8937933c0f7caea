"""`fetch` and `preset`: the paper's datasets."""

import argparse

from usertune.commands import AddCommand, Result
from usertune.commands.preparing.data import show_dataset

_DATASET_NAMES = ("c4", "stackoverflow", "ccnews")


def register(add_command: AddCommand) -> None:
    fetch = add_command("fetch", "Download one of the paper's datasets. The same command resumes.", _fetch, _show_fetch)
    _add_download_arguments(fetch)
    fetch.add_argument("--out", metavar="DIR", required=True, help="a folder, on a disk or in a bucket")
    fetch.add_argument("--dry-run", action="store_true", help="state the size and the licence, and stop")

    preset = add_command(
        "preset", "Fetch and build one of the paper's datasets. Beam options follow `--`.", _preset, _show_preset
    )
    _add_download_arguments(preset)
    preset.add_argument("--data", metavar="DIR", default="data", help="holds NAME and raw/NAME (default: data)")
    preset.add_argument("--overwrite", action="store_true", help="build the dataset even if one is there")


def _add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="NAME", choices=_DATASET_NAMES, help=", ".join(_DATASET_NAMES))
    parser.add_argument("--files", metavar="N", type=int, help="take only the first N files (C4 has 1,024)")
    parser.add_argument("--mirror", metavar="URL", help="a server to ask in place of the publisher's")


def _fetch(args: argparse.Namespace) -> Result:
    from pipelines.fetching import fetch

    return fetch(args.dataset, args.out, files=args.files, mirror=args.mirror, dry_run=args.dry_run)


def _show_fetch(result: Result) -> str:
    from pipelines.dataset.errors import printable

    state = f"{result['missing_bytes']:,} still to download" if result["missing_bytes"] else "all in place"
    return printable(
        f"{result['path']}: {len(result['files']):,} file(s) of {result['bytes']:,} bytes, {state}; "
        f"checked by {' and '.join(result['checks'])}"
    )


def _preset(args: argparse.Namespace) -> Result:
    from pipelines.presets import preset

    options = {"files": args.files, "mirror": args.mirror, "overwrite": args.overwrite}
    return preset(args.dataset, args.data, beam_options=args.passthrough, **options)


def _show_preset(result: Result) -> str:
    lines = [show_dataset(result), "", f"{'':<24}{'here':>12}{'expected':>14}{'difference':>14}"]
    for row in result["comparison"]:
        difference = f"{row['here'] - row['expected']:+,}" if row["here"] != row["expected"] else "none"
        lines.append(
            f"{row['count']:<24}{row['here']:>12,}{row['expected']:>14,}{difference:>14}  {row['according_to']}"
        )
    distinct_notes = dict.fromkeys(row["note"] for row in result["comparison"] if row["note"])
    lines += [f"note: {note}" for note in distinct_notes]
    return "\n".join(lines)
