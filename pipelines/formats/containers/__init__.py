"""What stands between a path and the bytes of one table or mailbox: compression, zip files, workbooks, saved folders."""
