"""The `email` source: folders of messages, mbox files and the Enron CSV, keyed by sender."""
