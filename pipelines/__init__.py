import logging

# Without the gcp extra, importing Beam warns on the root logger that BigQuery is missing, which no job here uses.
logging.getLogger().addFilter(lambda record: not str(record.msg).startswith("apitools not found"))
