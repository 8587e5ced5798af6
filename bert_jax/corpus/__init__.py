"""From raw text to records: documents, sentence pairs, masks, packed rows."""
