"""CSV and TSV files: finding the header, settling what quotes mean, and reading the rows."""
