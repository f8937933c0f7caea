"""The `table` source: texts, chats or long documents in JSON lines, CSV, TSV or Parquet."""
