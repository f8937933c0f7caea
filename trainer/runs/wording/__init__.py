"""The sentences in which both the model card and the report explain a release. They follow from its statement alone."""
