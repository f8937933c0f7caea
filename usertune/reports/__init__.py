"""`usertune report`: one self-contained HTML page for a privacy review. Also `describe`."""
