"""Turns raw text into the datasets that usertune trains on, with Apache Beam, and reads those datasets."""

import logging

# Without the gcp extra, importing Beam warns on the root logger that BigQuery is missing, which no job here uses.
logging.getLogger().addFilter(lambda log_record: not str(log_record.msg).startswith("apitools not found"))
