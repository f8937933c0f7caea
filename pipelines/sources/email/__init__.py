"""The `email` source: folders of messages, mbox files and the Enron CSV. A message's user is its sender."""
