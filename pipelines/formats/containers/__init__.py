"""What stands between a path and one file's bytes: compression, zip files, workbooks, saved folders."""
