"""A corpus: documents, their chunks, and the chunks' vectors."""
