"""Gives each sheet of a workbook a path of its own, as in `tickets.xlsx/March`."""

from typing import Any, cast

from upath import UPath
from upath.extensions import ProxyUPath

from pipelines.formats.containers.zip_files import enter_zip


class SheetPath(ProxyUPath):
    """The path of one sheet, whose last part is the sheet's name. Its size is that of the whole workbook."""

    __slots__ = ()

    @property
    def workbook(self) -> UPath:
        """The file that holds the sheet."""
        return enter_zip(UPath(str(self.parent)))

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Returns whether the workbook exists. Only reading it tells whether it has the sheet."""
        return self.workbook.exists()

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return self.workbook.stat()


def sheet_path(workbook: UPath, sheet_name: str) -> UPath:
    """Returns the path of the workbook's sheet, whether or not it has such a sheet."""
    return cast(UPath, SheetPath(f"{workbook}/{sheet_name}"))
